"""Reconstructs a video of any length as cameras, masks and Gaussians in standard files."""
