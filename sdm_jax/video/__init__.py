"""Reads videos and images as a player shows them, and finds their cuts. It needs no JAX."""
