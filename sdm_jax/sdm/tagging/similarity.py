"""Measures how alike videos' motions are.

Axes: V videos, S transitions, K numbers per transition.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

PARTS = 4  # so that left and then right differs from standing still
# Outlines that are much smaller than these count as no motion, and larger ones by their direction.
# For a matching model's tokens and its object readout, both are about 2% of the frame a second.
TOKEN_FLOOR, OBJECT_FLOOR = 0.1, 0.007
CHUNK = 1024  # outlines at a time, which stay in the cache
RELATIVE_FLOOR = 0.1  # for any other tokens, as a fraction of the median outline's size


def transitions_by_shot(
    bounds: Sequence[float], times: np.ndarray, wanted: np.ndarray
) -> list[np.ndarray]:
    """Returns the indices of each shot's transitions, among those that are `wanted` [S].

    Args:
        bounds: The times at which the shots start, and at which the last one ends.
        times: The time of each frame, [S + 1].
        wanted: Which transitions to keep. None of them may span an edit.
    """
    middles = ((times[:-1] + times[1:]) / 2)[wanted]
    return np.split(np.flatnonzero(wanted), np.searchsorted(middles, bounds[1:-1]))


def outline(rows: np.ndarray) -> np.ndarray:
    """Averages rows [S, K] over each of PARTS equal spans of time, giving [PARTS, K]."""
    ends = np.linspace(0, len(rows), PARTS + 1)
    covered = np.clip(ends[:, None] - np.arange(len(rows)), 0, 1)
    return np.diff(covered, axis=0) @ rows * PARTS / len(rows)


def compared_arrays(manifest: Mapping[str, Any]) -> dict[str, str]:
    """Names what is compared for the "camera" and the "object", under a folder's model.

    Tokens rank better than what a probe reads from them. The exception is a matching model's
    residual token, which mostly says where the object is, so its readout is used.
    """
    has_readout = manifest.get("matching") and "object" in manifest["probes"]
    return dict(camera="primary", object="object" if has_readout else "residual")


def direction_distances(
    outlines: np.ndarray, query: np.ndarray, compared: str, matching: bool
) -> np.ndarray:
    """Returns the distance [V] of each of `outlines` [V, PARTS, K] from `query` [PARTS, K].

    Each outline is scaled to about unit length first, so a slow pan to the left is nearer to a fast
    one than to a slow pan to the right. The distance is 0 for equal motion, and at most 2.

    Args:
        outlines: The shots to search.
        query: The shot to compare them with.
        compared: The array that they outline, from `compared_arrays`.
        matching: Whether the model has matching, in which case 0 stands for no motion. Other
            models' tokens are measured from the mean of `outlines`.
    """
    if compared == "object":  # Its third column, forward, is near chance.
        outlines, query = outlines[..., :2], query[..., :2]
    rows, wanted = outlines.reshape(len(outlines), -1), query.astype(np.float32).ravel()
    has_origin = matching and compared != "residual"
    if not has_origin:
        centre = np.tile(outlines.mean(axis=(0, 1)), PARTS)
        rows, wanted = rows - centre, wanted - centre
    sizes = np.sqrt(np.einsum("vk,vk->v", rows, rows))
    if has_origin:
        floor = np.sqrt(PARTS) * (OBJECT_FLOOR if compared == "object" else TOKEN_FLOOR)
    else:
        floor = RELATIVE_FLOOR * np.median(sizes) or 1
    scales = (1 / (sizes + floor)).astype(np.float32)
    wanted = wanted / np.float32(np.linalg.norm(wanted) + floor)
    found = np.empty(len(rows))
    for start in range(0, len(rows), CHUNK):
        chunk = np.s_[start : start + CHUNK]
        gaps = rows[chunk] * scales[chunk, None] - wanted
        found[chunk] = np.sqrt(np.einsum("vk,vk->v", gaps, gaps))
    return found
