"""Scores of cameras, views and masks, in NumPy. Poses are camera-to-world [..., 4, 4].

Axes: M pairs of adjacent frames, T frames, H and W pixels.
"""

import numpy as np
import scipy.ndimage
from scipy.spatial.transform import Rotation

THRESHOLDS = (5, 15, 30)  # degrees
DIRECTIONS = 2000  # tried for the best constant one; neighbours are about 4 degrees apart


def steps(poses: np.ndarray) -> np.ndarray:
    """[..., T, 4, 4] to each camera in the axes of the one before it, [M, 4, 4]."""
    return (np.linalg.inv(poses[..., :-1, :, :]) @ poses[..., 1:, :, :]).reshape(-1, 4, 4)


def rotation_errors(predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Geodesic, in degrees, [M]."""
    a, b = (Rotation.from_matrix(x[:, :3, :3]) for x in (predicted, true))
    return np.degrees((a.inv() * b).magnitude())


def direction_errors(predicted: np.ndarray, true: np.ndarray, folded: bool = True) -> np.ndarray:
    """Degrees between translations [..., 3]. A zero prediction is as wrong as can be."""
    across = np.linalg.norm(np.cross(predicted, true), axis=-1)
    angles = np.degrees(np.arctan2(across, (predicted * true).sum(axis=-1)))
    angles = np.minimum(angles, 180 - angles) if folded else angles
    return np.where(predicted.any(axis=-1), angles, 90 if folded else 180)


def pose_scores(predicted: np.ndarray, true: np.ndarray) -> dict[str, tuple[float, float]]:
    """Of `steps` [M, 4, 4], each beside its baseline.

    That is no rotation for RRA. For RTA it is the one direction that does best on these very pairs.
    """
    turned = rotation_errors(predicted, true)
    unturned = rotation_errors(np.tile(np.eye(4), (len(true), 1, 1)), true)
    scores = {"rotation error, degrees": (turned.mean(), unturned.mean())}
    scores |= {f"RRA@{x}": ((turned < x).mean(), (unturned < x).mean()) for x in THRESHOLDS}
    moved = np.linalg.norm(true[:, :3, 3], axis=-1) > 1e-9
    ours, theirs = predicted[moved, :3, 3], true[moved, :3, 3]
    for folded, suffix in [(True, ""), (False, " unfolded")] if moved.any() else []:
        errors = direction_errors(ours, theirs, folded)
        constant = np.array(
            [_shares(direction_errors(x, theirs, folded)) for x in _directions()]
        ).max(axis=0)
        for x, share, best in zip(THRESHOLDS, _shares(errors), constant, strict=True):
            scores[f"RTA@{x}{suffix}"] = (share, best)
    return {name: (float(a), float(b)) for name, (a, b) in scores.items()}


def align(predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Centres [T, 3] after Umeyama's best rotation, shift and scale."""
    a, b = predicted - predicted.mean(axis=0), true - true.mean(axis=0)
    left, strengths, right = np.linalg.svd(b.T @ a)
    signs = np.array([1, 1, np.sign(np.linalg.det(left @ right))])
    scale = strengths @ signs / max(np.square(a).sum(), 1e-30)
    return scale * a @ (left * signs @ right).T + true.mean(axis=0)


def trajectory_error(predicted: np.ndarray, true: np.ndarray) -> float:
    """The RMSE of aligned centres [T, 3]."""
    return float(np.sqrt(np.square(align(predicted, true) - true).sum(axis=-1).mean()))


def psnr(image: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Of each [..., H, W, 3] from 0 to 1. Equal images get 100 dB."""
    return -10 * np.log10(np.maximum(np.square(image - true).mean(axis=(-3, -2, -1)), 1e-10))


def ssim(image: np.ndarray, true: np.ndarray) -> np.ndarray:
    """With an 11-pixel Gaussian window of σ = 1.5, wherever it fits whole."""

    def mean(x: np.ndarray) -> np.ndarray:
        return scipy.ndimage.gaussian_filter(x, 1.5, radius=5, axes=(-3, -2))[..., 5:-5, 5:-5, :]

    x, y = image.astype(float), true.astype(float)
    a, b = mean(x), mean(y)
    spread, shared = mean(x * x + y * y) - a * a - b * b, mean(x * y) - a * b
    score = (2 * a * b + 0.01**2) / (a * a + b * b + 0.01**2)
    return (score * (2 * shared + 0.03**2) / (spread + 0.03**2)).mean(axis=(-3, -2, -1))


def mask_scores(predicted: np.ndarray, true: np.ndarray) -> dict[str, float]:
    """Over all the pixels of two boolean arrays."""
    both = (predicted & true).sum()
    counts = {"IoU": (predicted | true).sum(), "precision": predicted.sum(), "recall": true.sum()}
    return {name: float(both / max(count, 1)) for name, count in counts.items()}


def leak(styled_render: np.ndarray, clean_render: np.ndarray, styling: np.ndarray) -> float:
    """How much of a change of the target's look reaches its render: 0 is none, and 1 is all."""
    return float(((styled_render - clean_render) * styling).sum() / np.square(styling).sum())


def _shares(errors: np.ndarray) -> list[float]:
    return [(errors < x).mean() for x in THRESHOLDS]


def _directions() -> np.ndarray:
    """A Fibonacci lattice on the sphere, and the six axes."""
    i = np.arange(DIRECTIONS)
    z, angle = 1 - (2 * i + 1) / DIRECTIONS, i * np.pi * (3 - np.sqrt(5))
    ring = np.sqrt(1 - z * z)
    lattice = np.stack([ring * np.cos(angle), ring * np.sin(angle), z], axis=-1)
    return np.concatenate([lattice, np.eye(3), -np.eye(3)])
