"""Scores the motion that a model reads from videos whose motion is known, for `sdm evaluate`."""
