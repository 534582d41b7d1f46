"""Measures how alike videos' motions are.

Axes: V videos, S transitions, K numbers per transition.
"""

from collections.abc import Sequence

import numpy as np

PARTS = 4  # so that left and then right differs from standing still


def outline(rows: np.ndarray) -> np.ndarray:
    """Averages rows [S, K] over each of PARTS equal spans of time, giving [PARTS, K]."""
    ends = np.linspace(0, len(rows), PARTS + 1)
    covered = np.clip(ends[:, None] - np.arange(len(rows)), 0, 1)
    return np.diff(covered, axis=0) @ rows * PARTS / len(rows)


def distances(outlines: np.ndarray, query: int, scale: Sequence[float] | None) -> np.ndarray:
    """Returns the RMS distance [V] of each of `outlines` [V, PARTS, K] from the one at `query`.

    Each column is first divided by its `scale` [K]. Tokens have no scale of their own, so they are
    divided by their overall standard deviation among the videos.
    """
    unit = np.sqrt(outlines.var(axis=(0, 1)).mean()) or 1 if scale is None else np.array(scale)
    return np.sqrt(np.square((outlines - outlines[query]) / unit).mean(axis=(1, 2)))
