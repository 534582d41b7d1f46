"""Measures how an object moves across the image, from masks of object ids."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from sdm_jax.data.sources.masked import VOID

COMPONENTS = ("dx", "dy")
MIN_SPAN = 15  # An object must span more than this many pixels in every frame of a window.
MIN_TRAVEL = 0.05  # Its centroid must move at least this fraction of the image over the window.


class Blob(NamedTuple):
    """One object in one mask.

    `centroid` [2] is measured right and down, in image widths and heights. `span` is the longer
    side of the object's bounding box. It and `area` are in pixels.
    """

    centroid: np.ndarray
    span: int
    area: int


def measure(mask: np.ndarray) -> dict[int, Blob]:
    """Returns the objects of a mask, uint8 [H, W], by their ids."""
    blobs = {}
    for i, box in enumerate(ndimage.find_objects(mask, VOID - 1), 1):
        if box:
            y, x = np.nonzero(mask[box] == i)
            centroid = np.array([box[1].start + x.mean(), box[0].start + y.mean()]) + 0.5
            blobs[i] = Blob(centroid / mask.shape[::-1], max(mask[box].shape), len(x))
    return blobs


def displacement(window: Sequence[Mapping[int, Blob]]) -> np.ndarray | None:
    """Returns an object's displacement [2] between the last two frames of a window.

    The object is the largest of those that stay large enough and travel far enough. If there is no
    such object, the result is None.

    Args:
        window: Each frame's objects, as `measure` returns them.
    """
    passing = []
    for object_id in window[0]:
        if not all(object_id in blobs for blobs in window):
            continue
        track = [blobs[object_id] for blobs in window]
        travel = np.linalg.norm(track[-1].centroid - track[0].centroid)
        if min(blob.span for blob in track) > MIN_SPAN and travel >= MIN_TRAVEL:
            passing.append(track)
    if not passing:
        return None
    *_, earlier, later = max(passing, key=lambda track: sum(blob.area for blob in track))
    return later.centroid - earlier.centroid
