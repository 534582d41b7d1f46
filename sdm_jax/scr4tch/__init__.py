"""Scr4tch learns cameras, motion masks and deformable Gaussians from raw video.

docs/scr4tch.md says how to use it, and docs/scr4tch-method.md gives the equations.
"""
