"""Scr4tch learns cameras, motion masks and deformable Gaussians from raw video.

docs/scr4tch.md says how to use it, and gives the equations.
"""
