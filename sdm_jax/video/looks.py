"""Finds videos that share footage, however they were trimmed, retimed, cropped or mirrored.

Axes: T a video's thumbnails, P pictures that are sought, V views of a frame, S and D pixels along
the side of a thumbnail and of a detailed one. A box [2, 2] is the top and bottom, and the left and
right, of a crop, in shares of the picture.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import einops
import numpy as np
from PIL import Image
from scipy.spatial import KDTree

from sdm_jax.errors import UserError
from sdm_jax.video.images import LazyImage
from sdm_jax.video.notices import silenced
from sdm_jax.video.reading import iter_timed_frames

SIDE, DETAIL = 16, 48  # A thumbnail is grey, and has this many pixels a side.
TOLERANCE = 8  # The thumbnails of copies differ by at most this many grey levels in every pixel.
SOUGHT = 32  # At most this many thumbnails of a video are sought in the others.
COMMON = 8  # A picture that more videos than this show, and over half of all, is a title or a set.
STRIP = 0.4  # A strip is this narrow, so that any usual aspect ratio holds it.


# A crop is first sought with these edges on each axis, and then the nearest few boxes are fitted.
EDGES = np.array([(0, 1), (0, 0.85), (0.15, 1), (0, 0.7), (0.15, 0.85), (0.3, 1)])
BOXES = np.array(list(itertools.product(EDGES, EDGES)))
FITTED = 6
MOST_PICTURES = 200_000  # Among very many videos, fewer of each are sought.


class Looks(NamedTuple):
    """What a video shows."""

    frames: np.ndarray  # uint8 [T, V, S, S]
    details: np.ndarray  # uint8 [P, D, D], of evenly spaced ones among those frames

    def some(self, most: int) -> "Looks":
        """Returns at most `most` of the frames that have details, with those."""
        picked = spread(len(self.details), most)
        rows = spread(len(self.frames), len(self.details))[picked]
        return Looks(self.frames[rows], self.details[picked])


def of_image(image: Image.Image) -> tuple[np.ndarray, np.ndarray]:
    """Returns thumbnails [V, S, S] of an image and its two central strips, and its detail [D, D].

    One of the strips is the same after a crop to another aspect ratio, or with bars added.
    """
    grey, (width, height) = image.convert("L"), image.size
    x, y = max(width - STRIP * height, 0) / 2, max(height - STRIP * width, 0) / 2
    boxes = None, (x, 0, width - x, height), (0, y, width, height - y)
    resize = functools.partial(grey.resize, reducing_gap=4)
    views = [resize((SIDE, SIDE), Image.Resampling.BILINEAR, box) for box in boxes]
    return np.array(views), np.array(resize((DETAIL, DETAIL), Image.Resampling.BICUBIC))


def of_stills(images: Iterable[Image.Image]) -> Looks:
    """Returns the thumbnails of some images, each with its detail. There may be none."""
    pairs = [of_image(image) for image in images]
    frames = np.array([small for small, _ in pairs], np.uint8).reshape(-1, 3, SIDE, SIDE)
    return Looks(frames, np.array([x for _, x in pairs], np.uint8).reshape(-1, DETAIL, DETAIL))


def of_video(path: Path) -> Looks:
    """Returns the thumbnails of every frame that differs from the last one kept.

    All frames count, because sampling a trimmed copy would give other moments.
    """
    kept: list[np.ndarray] = []
    details: list[np.ndarray] = []

    def watch(time: float, load: LazyImage) -> None:
        with contextlib.suppress(UserError):  # The model may not need a damaged image.
            small, detail = of_image(load())
            if not kept or np.abs(small[0].astype(int) - kept[-1][0]).max() > TOLERANCE / 2:
                kept.append(small)
                details.append(detail)

    with silenced():
        list(iter_timed_frames(path, 1e-6, SIDE, 25, watch))  # It picks only the first frame.
    return Looks(np.stack(kept), np.stack([details[i] for i in spread(len(kept), SOUGHT)]))


def is_telling(thumbnails: np.ndarray) -> np.ndarray:
    """Returns which thumbnails [..., S, S] are not blank, as those of any fade are."""
    return np.ptp(thumbnails, axis=(-2, -1)) > 2 * TOLERANCE


def spread(count: int, most: int) -> np.ndarray:
    """Returns at most `most` indices, evenly spaced from 0 to `count` - 1."""
    return np.linspace(0, count - 1, min(count, most)).astype(int)


class Sought:
    """Pictures of some videos, indexed so that they can be found in others.

    Args:
        pictures: Their thumbnails, uint8 [P, V, S, S].
        details: Their detailed thumbnails, uint8 [P, D, D].
        owners: The number of each picture's video, [P], in rising order.
    """

    def __init__(self, pictures: np.ndarray, details: np.ndarray, owners: np.ndarray) -> None:
        self.pictures, self.details, self.owners = pictures, details, owners
        self._counts = np.bincount(owners)
        # A fourth view stands for any crop, and is judged by the whole picture.
        self.telling = is_telling(pictures)[:, [0, 1, 2, 0]]
        # A tree needs few dimensions, so it only finds candidates.
        self._trees = [KDTree(_blocks(x)) for x in pictures.swapaxes(0, 1)]
        means = einops.reduce(_filters(EDGES), "e (a h) d -> e a d", "mean", a=4)
        crops = np.einsum("yad,pde,xbe->pyxab", means, details, means, optimize=True)
        self._crops = KDTree(crops.reshape(-1, 16))

    @classmethod
    def of(cls, videos: Sequence[Looks]) -> Self:
        """Indexes what `Looks.some` gave for each video."""
        pictures, details = map(np.concatenate, zip(*videos, strict=True))
        owners = np.repeat(np.arange(len(videos)), [len(x.frames) for x in videos])
        return cls(pictures, details, owners)

    def shown_in(self, frames: np.ndarray, owner: int = -1) -> list[np.ndarray]:
        """Returns, for each view, the pictures that a video [T, V, S, S] shows, mirrored or not.

        `owner` is the video's number, if its own pictures are among those sought.
        """
        seen = np.zeros(self.telling.shape, bool)
        both_ways = np.concatenate([frames, frames[..., ::-1]], dtype=np.int16)
        for view, tree in enumerate(self._trees):
            for picture, blocks in zip(
                both_ways[:, view], _blocks(both_ways[:, view]), strict=True
            ):
                near = np.array(tree.query_ball_point(blocks, TOLERANCE, p=np.inf), int)
                gaps = np.abs(self.pictures[near, view] - picture)
                seen[near, view] |= gaps.max(axis=(1, 2)) <= TOLERANCE
        for some in np.array_split(both_ways[:, 0], len(frames) // 64 + 1):
            seen[self._cropped_in(some[is_telling(some)], owner), -1] = True
        return [np.flatnonzero(x) for x in seen.T]

    def sharing(self, shown: Sequence[np.ndarray]) -> Iterator[int]:
        """Yields the videos that share footage with one that shows these pictures.

        That takes all of a video's whole pictures, or else two telling ones that differ. One is
        not enough, since different events before a fixed camera may begin alike.
        """
        for view, found in enumerate(shown):
            others, starts = np.unique(self.owners[found], return_index=True)
            for other, own in zip(others, np.split(found, starts)[1:], strict=True):
                pictures = self.pictures[own[self.telling[own, view]], view % 3]
                moves = len(pictures) and np.ptp(pictures, axis=0).max() > 2 * TOLERANCE
                if moves or (view % 3 == 0 and len(own) == self._counts[other]):
                    yield int(other)

    def _cropped_in(self, frames: np.ndarray, owner: int) -> np.ndarray:
        """Returns the pictures, not of `owner`, of which one of the frames [T, S, S] is a crop."""
        # The owner's own pictures may be the nearest.
        _, near = self._crops.query(_blocks(frames), 8 * SOUGHT, eps=1, distance_upper_bound=96)
        picture, box = np.divmod(near, len(BOXES))
        others = np.append(self.owners, owner)[picture] != owner  # A lack of one is past the end.
        tried = others & (others.cumsum(axis=1) <= FITTED)
        found = picture[tried]
        crops = frames[tried.nonzero()[0]]
        return found[_are_crops(self.details[found], crops, BOXES[box[tried]])]


def shared_footage(
    videos: Sequence[Any], load: Callable[[Any], Looks] = lambda looks: looks
) -> list[tuple[int, int]]:
    """Returns the pairs of indices of the videos that share footage.

    Args:
        videos: Their `Looks`, or whatever `load` takes.
        load: Gives a video's looks, so that they need not all be in memory at once.
    """
    most = np.clip(MOST_PICTURES // len(videos), 4, SOUGHT)
    sought = Sought.of([load(x).some(most) for x in videos])
    shown = [sought.shown_in(load(x).frames, i) for i, x in enumerate(videos)]
    for view, found in enumerate(zip(*shown, strict=True)):
        counts = np.bincount(np.concatenate(found), minlength=len(sought.owners))
        sought.telling[:, view] &= counts <= max(COMMON, len(videos) / 2)
    sought.telling[:, -1] &= sought.telling[:, 0]
    return [(video, other) for video, x in enumerate(shown) for other in sought.sharing(x)]


def _are_crops(details: np.ndarray, crops: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Returns the rows in which a box of `details` [P, D, D] shows `crops` [P, S, S].

    Gauss-Newton moves the edges of `boxes` [P, 2, 2], and gives up on those that stay far off.
    """
    shares = (np.arange(SIDE, dtype=np.float32) + 0.5) / SIDE
    pulls = np.stack([1 - shares, shares], axis=-1)  # how far each edge moves each pixel
    left = np.arange(len(crops))
    # Some box of an unrelated picture may come near a crop that has little contrast.
    allowed = np.minimum(np.ptp(crops, axis=(1, 2)) / 8, TOLERANCE)
    for slack in (32, 16, 8, 4, 3, 2, 2, 1):
        rows, columns = _filters(boxes).swapaxes(0, 1)
        seen = rows @ details[left].astype(np.float32) @ columns.mT
        close = np.abs(crops[left] - seen).max(axis=(1, 2)) <= slack * allowed[left]
        left, seen, boxes = left[close], seen[close], boxes[close]
        down, right = (x[..., None] for x in np.gradient(seen, axis=(1, 2)))
        slopes = np.concatenate([down * pulls[:, None], right * pulls], -1).reshape(-1, SIDE**2, 4)
        errors = (crops[left] - seen).reshape(-1, SIDE**2, 1)
        pixels = np.linalg.solve(slopes.mT @ slopes + np.eye(4), slopes.mT @ errors)
        boxes = (boxes + pixels.reshape(-1, 2, 2) * np.diff(boxes) / SIDE).clip([0, 0.6], [0.4, 1])
    return left


def _filters(edges: np.ndarray) -> np.ndarray:
    """Returns the weights [..., S, D] that resize what lies between two edges [..., 2] to S."""
    first, last = np.moveaxis(DETAIL * edges.astype(np.float32), -1, 0)[..., None, None]
    pixels, centres = (np.arange(x, dtype=np.float32) + 0.5 for x in (DETAIL, SIDE))
    triangles = 1 - np.abs((pixels - first) * SIDE / (last - first) - centres[:, None])
    inside = (np.minimum(pixels - first, last - pixels) + 0.5).clip(0, 1)
    weights = triangles.clip(0) * inside
    return weights / weights.sum(axis=-1, keepdims=True)


def _blocks(thumbnails: np.ndarray) -> np.ndarray:
    """Returns the means [T, 16] of the blocks of thumbnails [T, S, S]."""
    blocks = einops.rearrange(thumbnails, "t (a h) (b w) -> t (a b) (h w)", a=4, b=4)
    return blocks.mean(axis=-1)
