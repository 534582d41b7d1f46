"""Fits the readouts that turn a model's tokens into motion. No gradient reaches the tokens."""
