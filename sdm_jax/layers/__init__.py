"""Layers that the backbones and both models share."""
