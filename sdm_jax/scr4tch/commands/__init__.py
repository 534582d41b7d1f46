"""The commands that a Scr4tch config runs in its own way."""
