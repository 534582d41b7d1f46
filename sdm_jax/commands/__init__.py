"""The commands, each a function that returns the exit status. `main.py` finds them by name."""
