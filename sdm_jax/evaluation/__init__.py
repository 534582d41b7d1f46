"""Scores trained models against true motion, beside baselines."""
