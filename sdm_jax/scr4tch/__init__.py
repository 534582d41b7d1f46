"""Scr4tch: cameras, motion masks and deformable Gaussians from raw video. See docs/scr4tch.md."""
