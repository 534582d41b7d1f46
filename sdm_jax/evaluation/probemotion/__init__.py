"""ProbeMotion, the paper's benchmark of linear probes on motion tokens."""
