"""Scores Scr4tch's cameras, new views and motion masks."""
