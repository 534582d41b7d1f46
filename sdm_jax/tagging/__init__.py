"""Splits videos into shots, and says in words how the camera and the objects move in each."""
