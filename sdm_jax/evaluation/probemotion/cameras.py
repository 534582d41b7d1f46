"""Gives the size of a small camera motion, from the background's or from VGGT's saved cameras.

Axes: H and W pixels, P points. Points are (x, y) in pixels.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from einops import rearrange
from PIL import Image
from scipy import ndimage, signal
from scipy.spatial.transform import Rotation

from sdm_jax.errors import UNREADABLE, UserError

SIDE = 256  # Images are resized to this many pixels on the longer side. The sizes below assume it.
FOCAL = SIDE / 2 / np.tan(np.radians(30))  # The true field of view is unknown; 60 degrees is usual.
PATCH = 6  # This is the radius of a tracked patch.
SEARCH_RADIUS = 16  # A patch is sought up to this far from where it was.
CELL = 16  # One point is chosen in each square cell with this side.
MIN_CONTRAST = 2.0  # A patch needs this many grey levels per pixel in its flattest direction.
MIN_CORRELATION = 0.7
TOLERANCE = 2.0  # A point agrees with the fitted motion if it lies this near to where that puts it.
# At least this number and this fraction of the points must agree. A logo on a moving picture does
# not reach that.
MIN_POINTS, MIN_FRACTION = 8, 0.4


class Step(NamedTuple):
    """The size of a camera's motion between two images.

    `degrees` is the angle of its rotation. `distance` is the length of its translation, in units of
    the distance to the scene.
    """

    degrees: float
    distance: float


def shrink(image: Image.Image) -> np.ndarray:
    """Returns the image in grey, float32 [H, W], with SIDE pixels on its longer side."""
    size = [max(round(side * SIDE / max(image.size)), 1) for side in image.size]
    return np.asarray(image.convert("L").resize((size[0], size[1])), np.float32)


def estimate(earlier: np.ndarray, later: np.ndarray, objects: np.ndarray) -> Step | None:
    """Estimates the camera's motion between two images.

    Args:
        earlier: The first image, as `shrink` returns it.
        later: The second image, likewise.
        objects: A boolean mask, of any size, that covers the objects in the first image.

    Returns:
        The motion, or None if the background cannot be tracked. That happens when it is blank or
        hidden, or moves by more than about 4 degrees.
    """
    if earlier.shape != later.shape or min(earlier.shape) <= 2 * PATCH:
        return None
    covered = np.asarray(Image.fromarray(objects).resize(earlier.shape[::-1]))
    points = _corners(earlier, covered)
    if len(points) < MIN_POINTS:
        return None
    moved, correlation = _track(earlier, later, points)
    needed = max(MIN_POINTS, MIN_FRACTION * len(points))
    found = correlation > MIN_CORRELATION
    if found.sum() < needed:
        return None
    before, after = _rays(points[found], earlier.shape), _rays(moved[found], earlier.shape)
    motion, errors = _fit(before, after)
    return motion if (errors * FOCAL < TOLERANCE).sum() >= needed else None


def _corners(image: np.ndarray, covered: np.ndarray) -> np.ndarray:
    """Finds the background point of each cell that is easiest to track, as int [P, 2].

    Points are rated by Shi and Tomasi's criterion.
    """
    dy, dx = np.gradient(image)
    xx, xy, yy = (ndimage.uniform_filter(x, 2 * PATCH + 1) for x in (dx * dx, dx * dy, dy * dy))
    strength = (xx + yy) / 2 - np.hypot((xx - yy) / 2, xy)
    strength[ndimage.maximum_filter(covered, 2 * PATCH + 1, mode="constant", cval=True)] = 0
    padding = [(0, -side % CELL) for side in image.shape]
    cells = rearrange(np.pad(strength, padding), "(r y) (c x) -> r c (y x)", y=CELL, x=CELL)
    row, column = np.nonzero(cells.max(-1) > MIN_CONTRAST**2)
    y, x = np.divmod(cells.argmax(-1)[row, column], CELL)
    return np.stack([column * CELL + x, row * CELL + y], -1)


def _track(
    earlier: np.ndarray, later: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns where each point's patch correlates best, int [P, 2], and that correlation, [P]."""
    patches = _windows_around(earlier, points, PATCH)
    areas = _windows_around(later, points, PATCH + SEARCH_RADIUS)
    patches -= patches.mean((1, 2), keepdims=True)
    patches /= np.linalg.norm(patches, axis=(1, 2), keepdims=True)
    products = signal.fftconvolve(areas, patches[:, ::-1, ::-1], "valid", axes=(1, 2))
    side = 2 * PATCH + 1
    variance = ndimage.uniform_filter(later**2, side) - ndimage.uniform_filter(later, side) ** 2
    norms = side * np.sqrt(np.maximum(_windows_around(variance, points, SEARCH_RADIUS), 1))
    scores = (products / norms).reshape(len(points), -1)
    y, x = np.divmod(scores.argmax(-1), 2 * SEARCH_RADIUS + 1)
    return points + np.stack([x, y], -1) - SEARCH_RADIUS, scores.max(-1)


def _windows_around(image: np.ndarray, points: np.ndarray, radius: int) -> np.ndarray:
    """Returns the square around each point, [P, 2 radius + 1, 2 radius + 1]."""
    padded = np.pad(image, radius, "symmetric")
    squares = np.lib.stride_tricks.sliding_window_view(padded, (2 * radius + 1,) * 2)
    return squares[points[:, 1], points[:, 0]]


def _rays(points: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Returns the unit vectors [P, 3] from the camera through points in an image of this shape."""
    centred = points - (np.array(shape[::-1]) - 1) / 2
    rays = np.column_stack([centred, np.full(len(points), FOCAL)])
    return rays / np.linalg.norm(rays, axis=1, keepdims=True)


def _fit(before: np.ndarray, after: np.ndarray) -> tuple[Step, np.ndarray]:
    """Fits a camera motion to rays [P, 3] that point at places at distance 1.

    Without depth, a sideways translation looks like a rotation. So the rotation explains all that
    it can, and the translation explains the rest.

    Returns:
        The motion, and each ray's error in radians.
    """
    # A translation moves each ray only by its component across that ray.
    across = np.eye(3) - after[:, :, None] * after[:, None, :]
    flow = after - before
    errors = np.linalg.norm(flow - np.median(flow, axis=0), axis=1)
    for _ in range(4):
        inliers = errors <= max(2 * np.median(errors), 1 / FOCAL)
        rotation = Rotation.align_vectors(after[inliers], before[inliers])[0]
        residual = after - rotation.apply(before)
        translation = np.linalg.lstsq(across[inliers].reshape(-1, 3), residual[inliers].ravel())[0]
        errors = np.linalg.norm(residual - across @ translation, axis=1)
    return Step(float(np.degrees(rotation.magnitude())), float(np.linalg.norm(translation))), errors


def read_cameras(path: Path) -> dict[int, np.ndarray]:
    """Reads world-to-camera matrices [3, 4] in OpenCV axes, by the number in each image's name."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            numbers, cameras = arrays["frames"].astype(int), arrays["extrinsic"].astype(float)
        if cameras.shape not in ((numbers.size, 3, 4), (1, numbers.size, 3, 4)):
            raise ValueError(f"{numbers.size} frames, but extrinsic is {list(cameras.shape)}")
        cameras = cameras.reshape(-1, 3, 4)
        if not (
            np.isfinite(cameras).all() and (abs(np.linalg.det(cameras[..., :3]) - 1) < 0.1).all()
        ):
            raise ValueError("extrinsic holds a matrix that is no pose")
    except UNREADABLE as error:
        raise UserError(
            f"{path}: cannot be read as cameras ({error}). Save `extrinsic` [S, 3, 4] and the "
            "images' numbers `frames` [S] with numpy.savez."
        ) from error
    return dict(zip(numbers.ravel().tolist(), cameras, strict=True))


def motion_between(earlier: np.ndarray, later: np.ndarray) -> Step:
    """Returns the size of the motion between two world-to-camera matrices [3, 4]."""
    rotation = Rotation.from_matrix(later[:, :3] @ earlier[:, :3].T)
    centres = [-camera[:, 3] @ camera[:, :3] for camera in (earlier, later)]
    distance = np.linalg.norm(centres[1] - centres[0])
    return Step(float(np.degrees(rotation.magnitude())), float(distance))
