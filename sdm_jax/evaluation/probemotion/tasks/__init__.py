"""ProbeMotion's tasks, with one module for each kind of data."""
