"""Computes the metrics of cameras, views and masks in NumPy, and holds a test's results.

Poses are camera-to-world matrices [..., 4, 4]. Axes: B clips, M pairs of adjacent frames,
T frames, H and W pixels.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.ndimage
import scipy.stats
from scipy.spatial.transform import Rotation

THRESHOLDS = (5, 15, 30)  # Accuracy is reported at each of these errors, in degrees.
DIRECTIONS = 2000  # The constant baseline tries this many directions, about 4 degrees apart.

CAMERA_NOTE = (
    "RRA@x and RTA@x are the shares of adjacent pairs whose rotation, or direction of travel, is "
    "within x degrees. RTA forgives a reversed direction unless it is unfolded. The trajectory "
    "error is an RMSE in the data's unit, after one rotation, shift and scale."
)


class Comparison(NamedTuple):
    """The model's value of one metric, beside the values of its baselines."""

    metric: str
    value: float
    baselines: Mapping[str, float]  # each baseline's value, by its name


class Result(NamedTuple):
    """The scores of one test on one set of data, with a note that says how to read them."""

    data: str
    test: str
    note: str
    scores: Sequence[Comparison]
    pictures: Mapping[str, bytes] = {}  # PNGs, by caption


def steps(poses: np.ndarray) -> np.ndarray:
    """Converts poses [..., T, 4, 4] to each one's pose relative to the one before, [M, 4, 4]."""
    return (np.linalg.inv(poses[..., :-1, :, :]) @ poses[..., 1:, :, :]).reshape(-1, 4, 4)


def rotation_errors(predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Returns the geodesic angles [M] between the rotations of two sets of poses, in degrees."""
    a, b = (Rotation.from_matrix(x[:, :3, :3]) for x in (predicted, true))
    return np.degrees((a.inv() * b).magnitude())


def direction_errors(predicted: np.ndarray, true: np.ndarray, folded: bool = True) -> np.ndarray:
    """Returns the angles between translations [..., 3], in degrees.

    If `folded`, a reversed direction counts as right. A prediction of zero gets the largest error.
    """
    across = np.linalg.norm(np.cross(predicted, true), axis=-1)
    angles = np.degrees(np.arctan2(across, (predicted * true).sum(axis=-1)))
    angles = np.minimum(angles, 180 - angles) if folded else angles
    return np.where(predicted.any(axis=-1), angles, 90 if folded else 180)


def pose_scores(predicted: np.ndarray, true: np.ndarray) -> dict[str, tuple[float, float]]:
    """Scores the relative poses [M, 4, 4] that `steps` returns.

    RRA@x and RTA@x, the relative rotation and translation accuracies, are the fractions of pairs
    whose rotation, or direction of translation, is within x degrees. RTA leaves out the pairs
    whose true camera stays in place.

    Returns:
        Each metric's value and its baseline, by name. The baseline for rotation is no rotation.
        For RTA it is the one direction that does best on these very pairs.
    """
    rotation = rotation_errors(predicted, true)
    identity = rotation_errors(np.tile(np.eye(4), (len(true), 1, 1)), true)
    scores = {"rotation error, degrees": (rotation.mean(), identity.mean())}
    scores |= {f"RRA@{x}": ((rotation < x).mean(), (identity < x).mean()) for x in THRESHOLDS}
    moved = np.linalg.norm(true[:, :3, 3], axis=-1) > 1e-9
    ours, theirs = predicted[moved, :3, 3], true[moved, :3, 3]
    if moved.any():
        for folded, suffix in [(False, " unfolded"), (True, "")]:
            errors = direction_errors(ours, theirs, folded)
            constants = np.array([direction_errors(x, theirs, folded) for x in _directions()])
            for x in THRESHOLDS:
                scores[f"RTA@{x}{suffix}"] = (errors < x).mean(), (constants < x).mean(1).max()
    return {name: (float(a), float(b)) for name, (a, b) in scores.items()}


def align(predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Fits centres [T, 3] to the true ones by Umeyama's rotation, translation and scale."""
    a, b = predicted - predicted.mean(axis=0), true - true.mean(axis=0)
    left, singular_values, right = np.linalg.svd(b.T @ a)
    signs = np.array([1, 1, np.sign(np.linalg.det(left @ right))])
    scale = singular_values @ signs / max(np.square(a).sum(), 1e-30)
    return scale * a @ (left * signs @ right).T + true.mean(axis=0)


def trajectory_error(predicted: np.ndarray, true: np.ndarray) -> float:
    """Returns the RMSE of predicted camera centres [T, 3] after `align`."""
    return float(np.sqrt(np.square(align(predicted, true) - true).sum(axis=-1).mean()))


def psnr(image: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Returns the PSNR of each image [..., H, W, 3] from 0 to 1. Equal images get 100 dB."""
    return -10 * np.log10(np.maximum(np.square(image - true).mean(axis=(-3, -2, -1)), 1e-10))


def ssim(image: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Returns the SSIM of each image [..., H, W, 3] from 0 to 1.

    It uses an 11-pixel Gaussian window of σ = 1.5, wherever the window fits inside the image.
    """

    def mean(x: np.ndarray) -> np.ndarray:
        return scipy.ndimage.gaussian_filter(x, 1.5, radius=5, axes=(-3, -2))[..., 5:-5, 5:-5, :]

    x, y = image.astype(float), true.astype(float)
    a, b = mean(x), mean(y)
    variances = mean(x * x + y * y) - a * a - b * b
    covariance = mean(x * y) - a * b
    score = (2 * a * b + 0.01**2) / (a * a + b * b + 0.01**2)
    return (score * (2 * covariance + 0.03**2) / (variances + 0.03**2)).mean(axis=(-3, -2, -1))


def mask_scores(predicted: np.ndarray, true: np.ndarray) -> dict[str, float]:
    """Returns the IoU, precision and recall over all the pixels of two boolean arrays."""
    both = (predicted & true).sum()
    counts = {"IoU": (predicted | true).sum(), "precision": predicted.sum(), "recall": true.sum()}
    return {name: float(both / max(count, 1)) for name, count in counts.items()}


def order(times: np.ndarray) -> float:
    """Returns the mean absolute rank correlation of clips' times [B, T] with its frames' order.

    A clip whose times are all equal scores 0.
    """
    frames = np.arange(times.shape[1])
    found = [scipy.stats.spearmanr(x, frames).statistic if np.ptp(x) else 0 for x in times]
    return float(np.abs(found).mean())


def leak(styled_render: np.ndarray, clean_render: np.ndarray, styling: np.ndarray) -> float:
    """Measures how much of a change in a target's appearance reaches its render.

    Args:
        styled_render: The render when the bootstrap saw the changed frames.
        clean_render: The render when it saw the original frames.
        styling: The changed target minus the original one.

    Returns:
        The fraction of the change that is in the render, where 0 is none and 1 is all.
    """
    return float(((styled_render - clean_render) * styling).sum() / np.square(styling).sum())


def _directions() -> np.ndarray:
    """Returns unit vectors: a Fibonacci lattice on the sphere, and both ways along each axis."""
    i = np.arange(DIRECTIONS)
    z, angle = 1 - (2 * i + 1) / DIRECTIONS, i * np.pi * (3 - np.sqrt(5))
    ring = np.sqrt(1 - z * z)
    lattice = np.stack([ring * np.cos(angle), ring * np.sin(angle), z], axis=-1)
    return np.concatenate([lattice, np.eye(3), -np.eye(3)])


def camera_scores(
    predicted: np.ndarray, true: np.ndarray, focals: np.ndarray, true_focal: Any, usual: float
) -> list[Comparison]:
    """Scores relative poses, the focal length and the trajectory, each beside its baselines.

    Args:
        predicted: The predicted camera-to-world poses, [B, T, 4, 4].
        true: The true poses, [B, T, 4, 4].
        focals: The predicted focal lengths, in image widths.
        true_focal: The true focal lengths in image widths. With None, they are not scored.
        usual: The focal length that the model starts from.
    """
    found = []
    for name, (value, baseline) in pose_scores(steps(predicted), steps(true)).items():
        baseline_name = "best constant direction" if "RTA" in name else "no rotation"
        found.append(Comparison(name, value, {baseline_name: baseline}))
    if true_focal is not None:
        ours, guess = (float(np.mean(np.abs(x / true_focal - 1))) for x in (focals, usual))
        found.append(Comparison("relative focal error", ours, {"untrained guess": guess}))

    def error(paths: np.ndarray) -> float:
        return float(np.mean(list(map(trajectory_error, paths, true[..., :3, 3]))))

    line = np.broadcast_to(np.arange(true.shape[1])[:, None], true[..., :3, 3].shape)
    baselines = {"standing still": error(0 * line), "steady straight line": error(line)}
    return [*found, Comparison("trajectory error", error(predicted[..., :3, 3]), baselines)]
