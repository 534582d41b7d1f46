"""Computes motion targets from poses. Cameras are camera-to-world [4, 4] with OpenCV axes."""

import numpy as np
from scipy.spatial.transform import Rotation

CAMERA = ("vx", "vy", "vz", "yaw", "pitch", "roll")
OBJECT = ("x", "y", "z")


def camera_motion(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    """Returns how the scene moves as the camera sees it, [6], in the later camera's axes.

    That is the inverse of the camera's own motion: a translation to the right gives a negative vx.
    The rotation is R_y(yaw) R_x(pitch) R_z(roll), in radians.
    """
    motion = np.linalg.solve(later, earlier)
    return np.concatenate([motion[:3, 3], Rotation.from_matrix(motion[:3, :3]).as_euler("YXZ")])


def object_motion(displacement: np.ndarray, later: np.ndarray, axes: str = "camera") -> np.ndarray:
    """Expresses a displacement [3] in the world in the later camera's axes.

    If `axes` is "world", the displacement is returned as it is.
    """
    return displacement @ later[:3, :3] if axes == "camera" else displacement


def transitions(cameras: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Returns the camera's and then the object's motion between consecutive frames, [T - 1, 9].

    Args:
        cameras: The camera's poses, [T, 4, 4].
        positions: The object's positions in the world, [T, 3].
    """
    steps = zip(cameras[:-1], cameras[1:], np.diff(positions, axis=0), strict=True)
    return np.array([[*camera_motion(a, b), *object_motion(moved, b)] for a, b, moved in steps])
