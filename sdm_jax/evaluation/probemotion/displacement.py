"""How an object moves across the image, from masks of object ids."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from sdm_jax.data.sources.masked import VOID

COMPONENTS = ("dx", "dy")
MIN_SPAN = 15  # pixels
MIN_TRAVEL = 0.05


class Blob(NamedTuple):
    centroid: np.ndarray  # [2], right and down, in image widths and heights
    span: int  # the longer side of its box, in pixels
    area: int


def measure(mask: np.ndarray) -> dict[int, Blob]:
    """The objects of a mask, uint8 [H, W], by id."""
    blobs = {}
    for i, box in enumerate(ndimage.find_objects(mask, VOID - 1), 1):
        if box:
            y, x = np.nonzero(mask[box] == i)
            centroid = np.array([box[1].start + x.mean(), box[0].start + y.mean()]) + 0.5
            blobs[i] = Blob(centroid / mask.shape[::-1], max(mask[box].shape), len(x))
    return blobs


def displacement(window: Sequence[Mapping[int, Blob]]) -> np.ndarray | None:
    """[2]: the last step of the largest object that stays large enough and travels far enough."""
    tracks = [[blobs[i] for blobs in window] for i in window[0] if all(i in x for x in window)]
    passing = [
        track
        for track in tracks
        if min(blob.span for blob in track) > MIN_SPAN
        and np.linalg.norm(track[-1].centroid - track[0].centroid) >= MIN_TRAVEL
    ]
    if not passing:
        return None
    *_, earlier, later = max(passing, key=lambda track: sum(blob.area for blob in track))
    return later.centroid - earlier.centroid
