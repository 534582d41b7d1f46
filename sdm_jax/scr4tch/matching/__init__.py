"""Estimates cameras, depth and motion from optical flow, for the network to start from.

All of it is ours and not the authors', and none of it has weights. `model.matching` turns it on.
"""
