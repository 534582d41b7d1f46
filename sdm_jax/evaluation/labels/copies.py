"""Finds videos that share footage, however they were trimmed, retimed, resized or mirrored.

Axes: T a video's thumbnails.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import einops
import numpy as np
from PIL import Image
from scipy.spatial import KDTree

from sdm_jax.errors import UserError
from sdm_jax.evaluation.labels.descriptors import Outcome
from sdm_jax.sdm.trained import Encoder
from sdm_jax.video.images import LazyImage
from sdm_jax.video.reading import iter_timed_frames

SIDE = 16  # A thumbnail is grey, and has this many pixels a side.
TOLERANCE = 8  # The thumbnails of copies differ by at most this many grey levels in every pixel.
SOUGHT = 32  # At most this many thumbnails of a video are sought in the others.
COMMON = 8  # A picture that more videos than this show, and over half of all, is a title or a set.


def by_looks(model: Encoder, videos: Iterable[Path], rate: float | None) -> Iterator[Outcome]:
    """Yields each video with its "looks", uint8 [T, SIDE, SIDE], or the reason that it has none."""
    for path in videos:
        try:
            yield path, dict(looks=_thumbnails(path, rate))
        except UserError as error:
            yield path, error


def shared_footage(looks: Sequence[np.ndarray]) -> list[tuple[int, int]]:
    """Returns the pairs of indices of the videos that share footage.

    Two videos do if one shows all the pictures sought of the other, or else two that differ. One
    picture is not enough, since different events before a fixed camera may begin alike.

    Args:
        looks: Each video's thumbnails, uint8 [T, SIDE, SIDE].
    """
    picked = [x[np.linspace(0, len(x) - 1, min(len(x), SOUGHT)).astype(int)] for x in looks]
    counts = np.array([len(x) for x in picked])
    owners, sought = np.repeat(np.arange(len(looks)), counts), np.concatenate(picked, dtype="i2")
    tree = KDTree(_blocks(sought))  # It needs few dimensions, so it only finds candidates.
    shown = []  # These are the pictures sought that each video shows.
    for x in looks:
        seen, both_ways = np.zeros(len(sought), bool), np.concatenate([x, x[:, :, ::-1]])
        for picture, blocks in zip(both_ways, _blocks(both_ways), strict=True):
            near = np.array(tree.query_ball_point(blocks, TOLERANCE, p=np.inf), int)
            seen[near] |= np.abs(sought[near] - picture).max(axis=(1, 2)) <= TOLERANCE
        shown.append(np.flatnonzero(seen))
    telling = np.bincount(np.concatenate(shown)) <= max(COMMON, len(looks) / 2)
    telling &= np.ptp(sought, axis=(1, 2)) > 2 * TOLERANCE  # A fade is blank in any video.
    pairs = []
    for video, found in enumerate(shown):
        others, starts = np.unique(owners[found], return_index=True)
        for other, own in zip(others, np.split(found, starts[1:]), strict=True):
            pictures = sought[own[telling[own]]]
            moves = len(pictures) and np.ptp(pictures, axis=0).max() > 2 * TOLERANCE
            if moves or len(own) == counts[other]:
                pairs.append((video, int(other)))
    return pairs


def _blocks(thumbnails: np.ndarray) -> np.ndarray:
    """Returns the means [T, 16] of each thumbnail's blocks."""
    return einops.reduce(thumbnails.astype(float), "t (a h) (b w) -> t (a b)", "mean", a=4, b=4)


def _thumbnails(path: Path, rate: float | None) -> np.ndarray:
    """Returns a thumbnail of every frame that differs from the last one kept, [T, SIDE, SIDE].

    All frames count, because sampling a trimmed copy would give other moments.
    """
    kept: list[np.ndarray] = []

    def watch(time: float, load: LazyImage) -> None:
        with contextlib.suppress(UserError):  # The model may not need a damaged image.
            grey = load().convert("L")
            small = np.array(grey.resize((SIDE, SIDE), Image.Resampling.BILINEAR), int)
            if not kept or np.abs(small - kept[-1]).max() > TOLERANCE / 2:
                kept.append(small.astype(np.uint8))

    for _ in iter_timed_frames(path, 1e-6, SIDE, rate, watch):  # It picks only the first frame.
        pass
    return np.stack(kept)
