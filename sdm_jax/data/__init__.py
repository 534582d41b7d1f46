"""Turns videos and rendered scenes into batches of features."""
