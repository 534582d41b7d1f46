"""Finds the picture in a frame, without the plain or blurred bars beside it or the captions on it.

Both stay in place while the camera moves, so they would look like a still background. Bars are
known by two straight edges, equally far from the middle, outside which there is no detail.
"""

import collections
import itertools
from collections.abc import Iterable, Iterator

import numpy as np
from PIL import Image, ImageFilter

from sdm_jax.video.images import resize
from sdm_jax.video.sizes import Size

BAR_FRAMES = 8  # Bars must stay in place for this many frames.
BAR_WIDTHS = (0.02, 0.38)  # the least and the most of a side that one bar takes
# Detail is the mean second difference of a line of pixels, in grey levels up to _MOST_DETAIL.
_BAR_DETAIL, _EDGE_DETAIL, _MOST_DETAIL = 1.0, 2.5, 16
_MEASURED_SIDE = 640  # Larger frames are measured at a fraction of their size.
CAPTIONS = 0.25  # Subtitles and logos lie within this fraction of the top or the bottom.
_FEWEST_SQUARES, _SQUARE = 6, 8  # They fill at least this many squares, of this side in pixels.
_FAINT_EDGE, _SHARP_EDGE = 8, 20  # in grey levels a pixel; those of a caption are sharp

Box = tuple[slice, slice]  # the rows and the columns of a picture


def pictures_of(frames: Iterable[np.ndarray], size: Size) -> Iterator[np.ndarray]:
    """Yields a video's uint8 RGB frames as a model should see them: bare, and resized to `size`."""
    before = None
    for (frame,) in (resize(x[None], size) for x in without_bars(frames)):
        yield without_captions(before, frame)
        before = frame


def without_captions(before: np.ndarray | None, frame: np.ndarray) -> np.ndarray:
    """Hides what has stayed in place near the top or the bottom of a frame whose middle has moved.

    Noise hides it, since a blur would also stay in place, and be matched.
    """
    if before is None:
        return frame
    greys = np.array([Image.fromarray(x).convert("L") for x in (before, frame)], np.float32)
    old, new = np.array(np.gradient(greys, axis=(1, 2))).swapaxes(0, 1)  # each [2, H, W]
    contrast, change, margin = np.abs(new), np.abs(new - old), round(CAPTIONS * len(frame))
    faint = contrast > _FAINT_EDGE
    # An edge along the motion looks still too, so each direction is judged by itself.
    edges, still = (
        x[:, margin : len(frame) - margin].sum(axis=(1, 2))
        for x in (faint, faint & (change < contrast / 3))
    )
    if (still >= 0.3 * edges).all():
        return frame
    sharp = contrast > _SHARP_EDGE
    edges, still = (
        np.array([Image.fromarray(np.float32(1) * x).reduce(_SQUARE) for x in pixels])
        for pixels in (sharp, sharp & (change < contrast / 6))
    )
    found = (still > np.maximum(edges / 2, 0.1)).all(axis=0)
    found[margin // _SQUARE : len(found) - margin // _SQUARE] = False
    if found.sum() < _FEWEST_SQUARES:
        return frame
    image, mask = Image.fromarray(frame), Image.fromarray(np.uint8(255) * found)
    mask = mask.filter(ImageFilter.MaxFilter(3)).resize(image.size, Image.Resampling.BILINEAR)
    noise = np.random.default_rng(frame.sum()).integers(-40, 41, (*frame.shape[:2], 1))
    coarse = noise.repeat(2, axis=0).repeat(2, axis=1)[: image.height, : image.width]
    hidden = (np.asarray(image.filter(ImageFilter.GaussianBlur(12))) + coarse).clip(0, 255)
    return np.array(Image.composite(Image.fromarray(hidden.astype(np.uint8)), image, mask))


def without_bars(frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yields the picture within each of a video's uint8 frames [H, W, 3]."""
    return (frame[box] for frame, box in with_boxes(frames))


def inside_bars(frames: Iterable[np.ndarray]) -> Box:
    """Returns the smallest box that holds the picture of each of a video's frames [H, W, 3]."""
    rows, columns = zip(*(box for _, box in with_boxes(frames)), strict=True)
    return min(rows), min(columns)


def likely_box(frame: np.ndarray) -> Box:
    """Returns the box of the picture as one frame [H, W] alone suggests it."""
    return _box(frame, [_bar(detail) for detail in _details(frame)])


def with_boxes(frames: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, Box]]:
    """Yields each frame with its picture's box, which changes only when bars come or go."""
    measured = ((frame, _details(frame)) for frame in map(np.array, frames))
    ahead = collections.deque(itertools.islice(measured, BAR_FRAMES))
    bars, enough = [0.0, 0.0], len(ahead)
    while ahead:
        frame, own = ahead[0]
        for axis, detail in enumerate(own):
            if not _is_bare(detail, bars[axis]):
                bars[axis] = 0.0
            details = [x[axis] for _, x in ahead if x[axis].shape == detail.shape]
            found = _bar(np.mean(details, axis=0)) if len(ahead) == enough else 0.0
            if found > bars[axis] + BAR_WIDTHS[0] and all(_is_bare(x, found) for x in details):
                bars[axis] = found
        yield frame, _box(frame, bars)
        ahead.popleft()
        ahead.extend(itertools.islice(measured, 1))


def _box(frame: np.ndarray, bars: list[float]) -> Box:
    top, left = (round(bar * side) for bar, side in zip(bars, frame.shape, strict=False))
    return np.s_[top : frame.shape[0] - top, left : frame.shape[1] - left]


def _details(frame: np.ndarray) -> list[np.ndarray]:
    """Returns the detail [2, lines] across and along each row, and then each column."""
    image = Image.fromarray(frame).convert("L").reduce(max(frame.shape) // _MEASURED_SIDE + 1)
    # Averaging along a line keeps a straight edge, and weakens noise.
    rows, columns = np.asarray(image.reduce((4, 1))), np.asarray(image.reduce((1, 4))).T
    bends = [
        np.abs(np.diff(x.astype(np.int16), 2, 0, x[:1], x[-1:])).clip(max=_MOST_DETAIL)
        for x in (rows, columns)
    ]
    return [
        np.stack([across.mean(axis=1), along.mean(axis=0).repeat(4)[: len(across)]])
        for across, along in (bends, bends[::-1])
    ]


def _is_bare(detail: np.ndarray, bar: float) -> bool:
    """Whether a third of each bar's lines lack detail. The others may hold subtitles or a logo."""
    bare = detail.max(axis=0) < _BAR_DETAIL
    lines = round(bar * len(bare)) - 1
    return lines < 1 or min(bare[:lines].sum(), bare[-lines:].sum()) > lines / 3


def _bar(detail: np.ndarray) -> float:
    """Returns the fraction of the lines that each bar takes, or 0 if there are no bars."""
    count, sides = detail.shape[1], np.stack([detail[0], detail[0, ::-1]])
    # A step shows in the lines on both sides of it, and the two bars may differ by a line.
    edges = np.maximum(sides[:, :-1], sides[:, 1:]).min(axis=0)
    # A third of each bar is bare, so most frames have no line to try.
    bare = np.count_nonzero(detail.max(axis=0) < _BAR_DETAIL)
    widest = min(round(BAR_WIDTHS[1] * count), 3 * bare // 2 + 2)
    for line in np.flatnonzero(edges[:widest] > _EDGE_DETAIL):
        near = edges[line : line + 4]  # Compression rings before the edge.
        peak = line + np.argmax(near > near.max() / 2)
        is_sharp = line >= 3 and edges[peak] > 3 * sides[:, line - 2].max()
        if is_sharp and _is_bare(detail, line / count):
            return float(peak + 2) / count
    return 0.0
