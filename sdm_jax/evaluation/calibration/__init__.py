"""Fits the readouts that turn a trained model's tokens into a table of motion."""
