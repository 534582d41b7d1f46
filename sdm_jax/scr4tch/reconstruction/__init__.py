"""From a video of any length to cameras, masks and Gaussians in standard files."""
