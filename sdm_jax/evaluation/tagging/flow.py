"""The tagger that a user would write instead: optical flow, and one homography per transition.

It shares the model's decoding, cuts and rules, so that only the measuring of motion differs.
"""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import cv2
import numpy as np

from sdm_jax.data.prefetching import prefetched
from sdm_jax.sdm.tagging.tags import Tags, tags_of
from sdm_jax.video.cuts import MarkedVideo

SPACING = 8  # pixels between the points that are kept of the dense flow
MOVER = 0.02  # the fraction of the frame, fitting the background worst, that counts as the object
FLOW_NOISE = 0.5  # pixels


def tag_videos(paths: Iterable[Path], fps: float, size: int) -> Iterator[list[tuple[float, Tags]]]:
    """Yields, for each video, the start and the tags of each shot."""
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    for _, marked in prefetched((path, MarkedVideo(path, fps, size)) for path in paths):
        shots: list[tuple[float, list[np.ndarray]]] = [(0.0, [])]
        greys = ((cv2.cvtColor(x.frame, cv2.COLOR_RGB2GRAY), x.cut) for x in marked)
        for (before, _), (after, cut) in itertools.pairwise(greys):
            if cut is None:
                flow = estimator.calc(before, after, None)  # type: ignore[call-overload]
                shots[-1][1].append(_motion(flow))
            else:
                shots.append((cut, []))
        motions = [(start, fps * np.reshape(rows, (-1, 5))) for start, rows in shots]
        yield [(start, tags_of(x[:, :4], 0 * x[:, :3], x[:, 4], fps)) for start, x in motions]


def _motion(flow: np.ndarray) -> np.ndarray:
    """Returns pan, tilt, zoom, roll and the object's speed [5], from a flow [H, H, 2] in pixels."""
    size = len(flow)
    rows, columns = np.indices((size, size))[:, 4::SPACING, 4::SPACING].reshape(2, -1)
    before = np.column_stack([columns, rows]).astype(np.float32)
    after = before + flow[rows, columns]
    homography, _ = cv2.findHomography(before, after, cv2.RANSAC, ransacReprojThreshold=1.0)
    if homography is None:
        return np.zeros(5)
    carried = cv2.perspectiveTransform(before[None], homography)[0]
    # A point that leaves the frame has no flow to trust.
    stays = ((carried >= 0) & (carried < size)).all(axis=1)
    unexplained = np.where(stays, np.linalg.norm(after - carried, axis=1), 0)
    object_speed = max(np.quantile(unexplained, 1 - MOVER) - FLOW_NOISE, 0) / size

    design = np.column_stack([np.ones(len(before)), (before + carried) / 2 / size - 0.5])
    affine = np.linalg.lstsq(design, (carried - before) / size)[0]
    (right, right_by_x, right_by_y), (down, down_by_x, down_by_y) = affine.T
    zoom, roll = (right_by_x + down_by_y) / 2, (right_by_y - down_by_x) / 2
    return np.array([-right, down, zoom, roll, object_speed])
