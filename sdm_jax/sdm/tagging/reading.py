"""Reads from a shot's tokens the motion that its tags are made of. Axes: S transitions, D width."""

from collections.abc import Mapping

import numpy as np

from sdm_jax.sdm.matching.grid import UNIT
from sdm_jax.sdm.readout import Readout
from sdm_jax.sdm.tagging.tags import Tags, tags_of

FOCAL_LENGTH = 0.85  # in frames, of a typical lens
SLOPE = np.sqrt(12)  # of a field's linear polynomials, which have a mean square of 1 over the frame


def read_tags(
    primary: np.ndarray,
    residual: np.ndarray,
    probes: Mapping[str, Readout],
    fps: float,
    matching: bool,
) -> Tags:
    """Tags a shot from its tokens [S, D].

    Args:
        primary: The primary tokens.
        residual: The residual tokens.
        probes: The model's "camera" and "object" readouts.
        fps: The model's frame rate.
        matching: Whether the model has matching. Its primary token is then the picture's own
            displacement, which gives how a move looks more exactly than the readout does.
    """
    if not len(primary):
        return Tags()
    pose = probes["camera"](primary)
    camera = _from_field(primary) if matching else _from_pose(pose)
    objects = np.linalg.norm(probes["object"](residual)[:, :2], axis=1)
    return tags_of(camera * fps, pose[:, :3] * fps, objects * fps, fps)


def _from_field(primary: np.ndarray) -> np.ndarray:
    """Returns pan, tilt, zoom and roll [S, 4], from the affine part of the displacement field."""
    field = UNIT * primary.astype(float).reshape(len(primary), 2, -1)
    (right, right_by_x, right_by_y), (down, down_by_x, down_by_y) = field[..., :3].transpose(
        1, 2, 0
    )
    zoom, roll = SLOPE * (right_by_x + down_by_y) / 2, SLOPE * (right_by_y - down_by_x) / 2
    return np.column_stack([-right, down, zoom, roll])  # The picture moves against the camera.


def _from_pose(pose: np.ndarray) -> np.ndarray:
    """Returns the same from the camera's translation and rotation [S, 6], for a scene 1 away."""
    (right, down, forward), (yaw, pitch, roll) = pose[:, :3].T, np.radians(pose[:, 3:].T)
    pan, tilt = FOCAL_LENGTH * (yaw + right), FOCAL_LENGTH * (pitch - down)
    return np.column_stack([pan, tilt, forward, roll])
