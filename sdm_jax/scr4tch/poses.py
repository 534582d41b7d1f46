"""Cameras as 4 x 4 camera-to-world matrices with OpenCV's axes, in float64 NumPy."""

import numpy as np
from scipy.spatial.transform import Rotation

from sdm_jax.scr4tch.geometry import Camera

OPENGL = np.diag([1.0, -1.0, -1.0, 1.0])  # A pose times this has the other convention's axes.


def matrices(cameras: Camera) -> np.ndarray:
    """[..., 4, 4]."""
    turns = Rotation.from_quat(np.asarray(cameras.quaternion, float), scalar_first=True)
    return compose(turns.as_matrix(), np.asarray(cameras.centre))


def compose(rotations: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """[..., 3, 3] and [..., 3] to [..., 4, 4]."""
    poses = np.tile(np.eye(4), (*centres.shape[:-1], 1, 1))
    poses[..., :3, :3], poses[..., :3, 3] = rotations, centres
    return poses


def camera(pose: np.ndarray, focal: float) -> Camera:
    turn = Rotation.from_matrix(pose[:3, :3]).as_quat(scalar_first=True)
    return Camera._make(np.asarray(x, np.float32) for x in (turn, pose[:3, 3], focal))


def transfer(pose: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """A true pose in a prediction's axes and scale, given the same views [N, 4, 4] in both.

    It keeps its place relative to the reference view, and the baselines' ratio gives the scale.
    """
    reference = len(true) // 2
    relative = np.linalg.inv(true[reference]) @ pose
    ours, theirs = (
        np.linalg.norm(x[:, :3, 3] - x[reference, :3, 3], axis=-1).sum() for x in (predicted, true)
    )
    relative[:3, 3] *= ours / max(theirs, 1e-12)
    return predicted[reference] @ relative
