"""Finds videos that share footage, however they were trimmed, retimed, resized or mirrored.

Axes: T a video's thumbnails, V views of a frame, S pixels along a thumbnail's side.
"""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import einops
import numpy as np
from PIL import Image
from scipy.spatial import KDTree

from sdm_jax.errors import UserError
from sdm_jax.video.images import LazyImage
from sdm_jax.video.reading import iter_timed_frames

SIDE = 16  # A thumbnail is grey, and has this many pixels a side.
TOLERANCE = 8  # The thumbnails of copies differ by at most this many grey levels in every pixel.
SOUGHT = 32  # At most this many thumbnails of a video are sought in the others.
COMMON = 8  # A picture that more videos than this show, and over half of all, is a title or a set.
STRIP = 0.4  # A strip is this narrow, so that any usual aspect ratio holds it.


def of_image(image: Image.Image) -> np.ndarray:
    """Returns thumbnails uint8 [V, S, S] of the whole image, and of its two central strips.

    One of the strips is the same after a crop to another aspect ratio, or with bars added.
    """
    grey, (width, height) = image.convert("L"), image.size
    x, y = max(width - STRIP * height, 0) / 2, max(height - STRIP * width, 0) / 2
    boxes = None, (x, 0, width - x, height), (0, y, width, height - y)
    return np.array([grey.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box) for box in boxes])


def of_video(path: Path) -> np.ndarray:
    """Returns the thumbnails [T, V, S, S] of every frame that differs from the last one kept.

    All frames count, because sampling a trimmed copy would give other moments.
    """
    kept: list[np.ndarray] = []

    def watch(time: float, load: LazyImage) -> None:
        with contextlib.suppress(UserError):  # The model may not need a damaged image.
            small = of_image(load())
            if not kept or np.abs(small[0].astype(int) - kept[-1][0]).max() > TOLERANCE / 2:
                kept.append(small)

    for _ in iter_timed_frames(path, 1e-6, SIDE, 25, watch):  # It picks only the first frame.
        pass
    return np.stack(kept)


def spread(count: int, most: int) -> np.ndarray:
    """Returns at most `most` indices, evenly spaced from 0 to `count` - 1."""
    return np.linspace(0, count - 1, min(count, most)).astype(int)


class Sought:
    """Pictures of some videos, indexed so that they can be found in others.

    Args:
        pictures: Their thumbnails, uint8 [P, V, S, S].
        owners: The number of each picture's video, [P], in rising order.
    """

    def __init__(self, pictures: np.ndarray, owners: np.ndarray) -> None:
        self.pictures, self.owners, self._counts = pictures, owners, np.bincount(owners)
        self.telling = np.ptp(pictures, axis=(2, 3)) > 2 * TOLERANCE  # Any fade is blank.
        # A tree needs few dimensions, so it only finds candidates.
        self._trees = [KDTree(_blocks(x)) for x in pictures.swapaxes(0, 1)]

    def shown_in(self, looks: np.ndarray) -> list[np.ndarray]:
        """Returns, for each view, the pictures that a video [T, V, S, S] shows, mirrored or not."""
        seen = np.zeros(self.telling.shape, bool)
        for view, tree in enumerate(self._trees):
            both_ways = np.concatenate([looks[:, view], looks[:, view, :, ::-1]], dtype=np.int16)
            for picture, blocks in zip(both_ways, _blocks(both_ways), strict=True):
                near = np.array(tree.query_ball_point(blocks, TOLERANCE, p=np.inf), int)
                gaps = np.abs(self.pictures[near, view] - picture)
                seen[near, view] |= gaps.max(axis=(1, 2)) <= TOLERANCE
        return [np.flatnonzero(x) for x in seen.T]

    def sharing(self, shown: Sequence[np.ndarray]) -> Iterator[int]:
        """Yields the videos that share footage with one that shows these pictures.

        That takes all of a video's whole pictures, or else two telling ones that differ. One is
        not enough, since different events before a fixed camera may begin alike.
        """
        for view, found in enumerate(shown):
            others, starts = np.unique(self.owners[found], return_index=True)
            for other, own in zip(others, np.split(found, starts)[1:], strict=True):
                pictures = self.pictures[own[self.telling[own, view]], view]
                moves = len(pictures) and np.ptp(pictures, axis=0).max() > 2 * TOLERANCE
                if moves or (view == 0 and len(own) == self._counts[other]):
                    yield int(other)


def shared_footage(looks: Sequence[np.ndarray]) -> list[tuple[int, int]]:
    """Returns the pairs of indices of the videos, each [T, V, S, S], that share footage."""
    picked = [x[spread(len(x), SOUGHT)] for x in looks]
    owners = np.repeat(np.arange(len(looks)), [len(x) for x in picked])
    sought = Sought(np.concatenate(picked), owners)
    shown = [sought.shown_in(x) for x in looks]
    for view, found in enumerate(zip(*shown, strict=True)):
        sought.telling[:, view] &= np.bincount(np.concatenate(found)) <= max(COMMON, len(looks) / 2)
    return [(video, other) for video, x in enumerate(shown) for other in sought.sharing(x)]


def _blocks(thumbnails: np.ndarray) -> np.ndarray:
    """Returns the means [T, 16] of the blocks of thumbnails [T, S, S]."""
    blocks = einops.rearrange(thumbnails, "t (a h) (b w) -> t (a b) (h w)", a=4, b=4)
    return blocks.mean(axis=-1)
