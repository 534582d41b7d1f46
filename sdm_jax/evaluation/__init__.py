"""Scores a model's table of motion against true motion, beside baselines."""
