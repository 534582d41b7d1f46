"""The Structured Dynamics Model: its network, loss, training and trained form."""
