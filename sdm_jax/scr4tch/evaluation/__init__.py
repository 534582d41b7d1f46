"""Scores of a trained Scr4tch, each beside a trivial baseline."""
