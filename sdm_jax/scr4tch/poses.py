"""Handles cameras as 4 x 4 camera-to-world matrices with OpenCV's axes, in float64 NumPy."""

import numpy as np
from scipy.spatial.transform import Rotation

from sdm_jax.scr4tch.geometry import Camera

# Multiplying a pose by this converts OpenCV's axes to OpenGL's, and back.
OPENGL = np.diag([1.0, -1.0, -1.0, 1.0])


def matrices(cameras: Camera) -> np.ndarray:
    """Converts cameras to pose matrices [..., 4, 4]."""
    rotations = Rotation.from_quat(np.asarray(cameras.quaternion, float), scalar_first=True)
    return compose(rotations.as_matrix(), np.asarray(cameras.centre))


def compose(rotations: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Builds poses [..., 4, 4] from rotations [..., 3, 3] and camera centres [..., 3]."""
    poses = np.tile(np.eye(4), (*centres.shape[:-1], 1, 1))
    poses[..., :3, :3], poses[..., :3, 3] = rotations, centres
    return poses


def camera(pose: np.ndarray, focal: float) -> Camera:
    """Converts a pose [4, 4] and a focal length in image widths to a float32 `Camera`."""
    quaternion = Rotation.from_matrix(pose[:3, :3]).as_quat(scalar_first=True)
    return Camera._make(np.asarray(x, np.float32) for x in (quaternion, pose[:3, 3], focal))


def transfer(pose: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Carries a true pose into the axes and scale of a prediction.

    The pose keeps its place relative to the reference view. The scale is the ratio of the summed
    distances from that view's camera to the others.

    Args:
        pose: The pose to carry over, [4, 4], in the same world as `true`.
        true: The true poses of some views, [N, 4, 4].
        predicted: The predicted poses of the same views, [N, 4, 4].
    """
    reference = len(true) // 2
    relative = np.linalg.inv(true[reference]) @ pose

    def extent(poses: np.ndarray) -> float:
        return np.linalg.norm(poses[:, :3, 3] - poses[reference, :3, 3], axis=-1).sum()

    relative[:3, 3] *= extent(predicted) / max(extent(true), 1e-12)
    return predicted[reference] @ relative
