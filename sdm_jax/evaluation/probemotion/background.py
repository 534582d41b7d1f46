"""Estimates a small camera motion from how the background moves between two images.

Axes: H and W pixels, P points. Points are (x, y) in pixels.
"""

from typing import NamedTuple

import numpy as np
from einops import rearrange
from PIL import Image
from scipy import ndimage, signal
from scipy.spatial.transform import Rotation

SIDE = 256  # pixels along the longer side, which the sizes below refer to
FOCAL = SIDE / 2 / np.tan(np.radians(30))  # The true field of view is unknown; 60 degrees is usual.
PATCH, REACH, CELL = 6, 16, 16  # a patch's radius, how far it is sought, and the points' spacing
MIN_CONTRAST = 2.0  # grey levels per pixel, in a patch's flattest direction
MIN_CORRELATION = 0.7
TOLERANCE = 2.0  # how far a point may lie from where the fitted motion puts it
MIN_POINTS, MIN_SHARE = 8, 0.4  # that must agree; a logo on a moving picture does not reach that


class Step(NamedTuple):
    degrees: float
    distance: float  # in units of the distance to the scene


def shrink(image: Image.Image) -> np.ndarray:
    """Grey, float32 [H, W]."""
    size = [max(round(side * SIDE / max(image.size)), 1) for side in image.size]
    return np.asarray(image.convert("L").resize((size[0], size[1])), np.float32)


def estimate(earlier: np.ndarray, later: np.ndarray, objects: np.ndarray) -> Step | None:
    """From two `shrink` images, and a bool mask of any size that covers the first one's objects.

    None if the background cannot be followed: it is blank or hidden, or moves over about 4 degrees.
    """
    if earlier.shape != later.shape or min(earlier.shape) <= 2 * PATCH:
        return None
    covered = np.asarray(Image.fromarray(objects).resize(earlier.shape[::-1]))
    points = _corners(earlier, covered)
    if len(points) < MIN_POINTS:
        return None
    moved, correlation = _follow(earlier, later, points)
    needed, found = max(MIN_POINTS, MIN_SHARE * len(points)), correlation > MIN_CORRELATION
    if found.sum() < needed:
        return None
    step, errors = _fit(*(_rays(x[found], earlier.shape) for x in (points, moved)))
    return step if (errors * FOCAL < TOLERANCE).sum() >= needed else None


def _corners(image: np.ndarray, covered: np.ndarray) -> np.ndarray:
    """int [P, 2]: of each cell, the background patch that is easiest to follow (Shi and Tomasi)."""
    dy, dx = np.gradient(image)
    xx, xy, yy = (ndimage.uniform_filter(x, 2 * PATCH + 1) for x in (dx * dx, dx * dy, dy * dy))
    strength = (xx + yy) / 2 - np.hypot((xx - yy) / 2, xy)
    strength[ndimage.maximum_filter(covered, 2 * PATCH + 1, mode="constant", cval=True)] = 0
    padding = [(0, -side % CELL) for side in image.shape]
    cells = rearrange(np.pad(strength, padding), "(r y) (c x) -> r c (y x)", y=CELL, x=CELL)
    row, column = np.nonzero(cells.max(-1) > MIN_CONTRAST**2)
    y, x = np.divmod(cells.argmax(-1)[row, column], CELL)
    return np.stack([column * CELL + x, row * CELL + y], -1)


def _follow(
    earlier: np.ndarray, later: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Where each patch correlates best, int [P, 2], and how well, [P]."""
    patches, areas = _around(earlier, points, PATCH), _around(later, points, PATCH + REACH)
    patches -= patches.mean((1, 2), keepdims=True)
    patches /= np.linalg.norm(patches, axis=(1, 2), keepdims=True)
    products = signal.fftconvolve(areas, patches[:, ::-1, ::-1], "valid", axes=(1, 2))
    side = 2 * PATCH + 1
    variance = ndimage.uniform_filter(later**2, side) - ndimage.uniform_filter(later, side) ** 2
    norms = side * np.sqrt(np.maximum(_around(variance, points, REACH), 1))
    scores = (products / norms).reshape(len(points), -1)
    y, x = np.divmod(scores.argmax(-1), 2 * REACH + 1)
    return points + np.stack([x, y], -1) - REACH, scores.max(-1)


def _around(image: np.ndarray, points: np.ndarray, radius: int) -> np.ndarray:
    """[P, 2 radius + 1, 2 radius + 1]."""
    padded = np.pad(image, radius, "symmetric")
    squares = np.lib.stride_tricks.sliding_window_view(padded, (2 * radius + 1,) * 2)
    return squares[points[:, 1], points[:, 0]]


def _rays(points: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Unit vectors [P, 3]."""
    centred = points - (np.array(shape[::-1]) - 1) / 2
    rays = np.column_stack([centred, np.full(len(points), FOCAL)])
    return rays / np.linalg.norm(rays, axis=1, keepdims=True)


def _fit(before: np.ndarray, after: np.ndarray) -> tuple[Step, np.ndarray]:
    """The motion between rays [P, 3] to points at distance 1, and each ray's error in radians.

    Without depth, a step sideways looks like a turn. So the rotation explains all that it can, and
    the translation the rest.
    """
    across = np.eye(3) - after[:, :, None] * after[:, None, :]  # how a translation moves each ray
    flow = after - before
    errors = np.linalg.norm(flow - np.median(flow, axis=0), axis=1)
    for _ in range(4):
        kept = errors <= max(2 * np.median(errors), 1 / FOCAL)
        rotation = Rotation.align_vectors(after[kept], before[kept])[0]
        rest = after - rotation.apply(before)
        translation = np.linalg.lstsq(across[kept].reshape(-1, 3), rest[kept].ravel())[0]
        errors = np.linalg.norm(rest - across @ translation, axis=1)
    return Step(float(np.degrees(rotation.magnitude())), float(np.linalg.norm(translation))), errors
