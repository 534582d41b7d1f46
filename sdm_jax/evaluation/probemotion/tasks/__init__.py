"""ProbeMotion's tasks, with one module for each dataset."""
