"""Draws the camera's and an object's motion on a frame, as arrows and a tinted region.

Axes: G points along a side of the frame. Displacements are (right, down), as fractions of the
frame's width and height.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

CAMERA, OBJECT, WHITE = (70, 200, 255), (255, 150, 20), (255, 255, 255)
LONGER_SIDE, SPACING = 864, 72  # in pixels, of the picture and of the grid of arrows
SHORTEST = 3  # pixels; a shorter arrow is drawn as a dot
FINER = 2  # Arrows are drawn this many times too large and then reduced, which smooths their edges.

Colour = tuple[int, int, int]


class Flow(NamedTuple):
    """How the picture moves in one transition. What is unknown or absent is None."""

    camera: np.ndarray | None = None  # [G, G, 2]: the displacements that the camera causes
    shift: np.ndarray | None = None  # [2]: the object's displacement against the background
    region: np.ndarray | None = None  # [G, G]: above 0 where the object is in the later frame


def fitted(frame: np.ndarray) -> Image.Image:
    """Resizes a frame [H, W, 3] so that its longer side is LONGER_SIDE, and both sides are even."""
    height, width = (
        max(2 * round(x * LONGER_SIDE / max(frame.shape[:2]) / 2), 2) for x in frame.shape[:2]
    )
    return Image.fromarray(frame).resize((width, height), Image.Resampling.BICUBIC, reducing_gap=2)


def with_motion(picture: Image.Image, flow: Flow, phase: float, gain: float) -> Image.Image:
    """Returns a copy of a picture with motion drawn on it.

    Args:
        picture: A frame from within the transition.
        flow: The transition's motion.
        phase: Where the frame lies in the transition, from 0 at its start to 1 at its end.
        gain: An arrow is this many times as long as its displacement.
    """
    size, page = np.array(picture.size), picture.copy()
    inside, centre = np.zeros(size[::-1], bool), size / 2
    if flow.region is not None:
        inside = _region(flow, picture.size, phase)
        page.paste(OBJECT, mask=Image.fromarray(np.uint8(70) * inside))
        page.paste(OBJECT, mask=Image.fromarray(inside & ~ndimage.minimum_filter(inside, 5)))
        centre = _deepest(inside) if inside.any() else centre
    layer = Image.new("RGBA", tuple(FINER * size))
    draw = ImageDraw.Draw(layer)
    if flow.camera is not None:
        across, down = ((np.arange(n) + 0.5) / n for n in np.maximum(size // SPACING, 1))
        points = np.stack(np.meshgrid(across, down), axis=-1).reshape(-1, 2)
        vectors = gain * size * _sampled(flow.camera, points)
        # One factor shortens them all, so that a fast zoom still looks like a zoom.
        vectors /= max(np.linalg.norm(vectors, axis=1).max() / (0.9 * SPACING), 1)
        for point, vector in zip(points * size, vectors, strict=True):
            if not inside[int(point[1]), int(point[0])]:
                _arrow(draw, point, vector, CAMERA, 2)
    if flow.shift is not None:
        vector = gain * size * flow.shift
        _arrow(draw, centre, vector / max(np.hypot(*vector) / (3 * SPACING), 1), OBJECT, 5)
    layer = layer.reduce(FINER)
    page.paste(layer, mask=layer)
    return page


def captioned(picture: Image.Image, lines: Sequence[Sequence[tuple[str, Colour]]]) -> Image.Image:
    """Returns a picture with lines of text over its foot, each made of coloured phrases."""
    page, font = picture.copy(), ImageFont.load_default(14)
    draw = ImageDraw.Draw(page)
    for row, phrases in enumerate(lines):
        x, y = 8.0, page.height - 20 * (len(lines) - row) - 4
        for text, colour in phrases:
            width = font.getlength(text)
            draw.rectangle((x - 6, y - 1, x + width + 6, y + 18), "black")
            draw.text((x, y), text, colour, font)
            x += width + 12
    return page


def _sampled(field: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Interpolates a field [G, G, 2] at (x, y) points [P, 2], which run from 0 to 1."""
    where = (points * len(field) - 0.5).T[::-1]
    axes = [ndimage.map_coordinates(field[..., i], where, order=1, mode="nearest") for i in (0, 1)]
    return np.column_stack(axes)


def _region(flow: Flow, size: tuple[int, int], phase: float) -> np.ndarray:
    """Returns the object's pixels [H, W], moved back from the transition's end to `phase`."""
    assert flow.camera is not None and flow.shift is not None and flow.region is not None
    travel = flow.shift + flow.camera[flow.region > 0].mean(axis=0)
    back = (phase - 1) * travel[::-1] * len(flow.region)
    logits = ndimage.shift(flow.region.astype(np.float32), back, order=1, mode="nearest")
    return np.asarray(Image.fromarray(logits).resize(size, Image.Resampling.BICUBIC)) > 0


def _deepest(inside: np.ndarray, step: int = 8) -> np.ndarray:
    """Returns the (x, y) point that is farthest inside a region. Its centroid may lie outside."""
    depth = ndimage.distance_transform_edt(np.pad(inside[::step, ::step], 1))[1:-1, 1:-1]
    return step * np.array(np.unravel_index(depth.argmax(), depth.shape))[::-1]


def _arrow(
    draw: ImageDraw.ImageDraw, middle: np.ndarray, vector: np.ndarray, colour: Colour, width: int
) -> None:
    """Draws an arrow about its middle, with a dark edge that shows on any background."""
    length = float(np.hypot(*vector))
    for fill, thickness in (((0, 0, 0), FINER * (width + 2)), (colour, FINER * width)):
        if length < SHORTEST:
            draw.circle(tuple(FINER * middle), 0.75 * thickness, fill)
            continue
        tail, tip = FINER * (middle - vector / 2), FINER * (middle + vector / 2)
        back = FINER * vector / length * min(4 * width + 1, max(0.6 * length, 2 * width))
        side = 0.6 * back[::-1] * [1, -1]
        for stroke in ([tail, tip], [tip - back + side, tip, tip - back - side]):
            draw.line([tuple(x) for x in stroke], fill, thickness, joint="curve")
