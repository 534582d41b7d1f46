"""Refines the camera's motion by the epipolar constraint on a primary token's field.

A sideways translation and a rotation look nearly alike, so a readout's network hedges between them.
Where there is parallax, geometry can tell. This module needs only NumPy.

Axes: S transitions, N points, D width.
"""

import numpy as np

from sdm_jax.layers.grid import UNIT, places, polynomials

POINTS, ROUNDS = 144, 6
CHUNK = 64  # transitions at a time
LENS = np.array([0.85, 1.3])  # a typical focal length, in the picture's widths and in its heights
# These standard deviations weigh the priors. A rotation's, in radians, is the first plus the second
# times the sideways translation times its share of the sideways motion. The field's error is in
# fractions of the frame.
TURN_DOUBT, HEADING_DOUBT, LENS_DOUBT, FIELD_DOUBT = (3e-4, 4.0), 3.0, 0.3, 1e-4
INDEPENDENT = 64  # The field's errors count as this many independent ones.


def rotations(angles: np.ndarray) -> np.ndarray:
    """Returns the matrices [..., 3, 3] of yaws, pitches and rolls [..., 3], in radians."""
    matrices = np.zeros((3, *angles.shape[:-1], 3, 3)) + np.eye(3)
    for axis, (i, j) in enumerate([(2, 0), (1, 2), (0, 1)]):  # Each turns axis i towards axis j.
        matrix, cos, sin = matrices[axis], np.cos(angles[..., axis]), np.sin(angles[..., axis])
        matrix[..., i, i] = matrix[..., j, j] = cos
        matrix[..., j, i], matrix[..., i, j] = sin, -sin
    return matrices[0] @ matrices[1] @ matrices[2]


def refined(motion: np.ndarray, primary: np.ndarray) -> np.ndarray:
    """Returns the camera's motion [S, 6] that best fits both an estimate and the tokens [S, D].

    Gauss-Newton steps adjust the rotation, the heading, and the focal length along each side.
    """
    if len(motion) > CHUNK:
        starts = range(0, len(motion), CHUNK)
        return np.vstack([refined(motion[i : i + CHUNK], primary[i : i + CHUNK]) for i in starts])
    after = places(POINTS) - 0.5
    field = primary.reshape(-1, 2, count := primary.shape[1] // 2) @ polynomials(POINTS, count).T
    before = after - UNIT * field.swapaxes(1, 2)
    in_view = (np.abs(before) < 0.5).all(axis=-1)

    def errors(x: np.ndarray) -> np.ndarray:
        """Returns the distances [..., S, N] from the epipolar lines of parameters [..., S, 8]."""
        lens = LENS * np.exp(x[..., None, 6:])
        a, b = (np.insert(points / lens, 2, 1, axis=-1) for points in (before, after))
        lines = np.cross(x[..., None, 3:6], b @ rotations(x[..., :3]).swapaxes(-1, -2))
        return (lines * a).sum(axis=-1) / np.sqrt(np.square(lines[..., :2] / lens).sum(-1) + 1e-3)

    def unit(vectors: np.ndarray) -> np.ndarray:
        return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12)

    step, turn = motion[:, :3], np.radians(motion[:, 3:])
    x = prior = np.hstack([turn, unit(step), np.zeros((len(motion), 2))])
    doubts = np.tile(
        [*[TURN_DOUBT[0]] * 3, *[HEADING_DOUBT] * 3, LENS_DOUBT, LENS_DOUBT], (len(x), 1)
    )
    sideways, turned = np.hypot(*step.T[:2]), np.hypot(*turn.T[:2])
    doubts[:, :3] += TURN_DOUBT[1] * (sideways**2 / (sideways + turned + 1e-9))[:, None]
    for _ in range(ROUNDS):
        error, *nudged = errors(x + 1e-6 * np.eye(9, 8, -1)[:, None])
        slopes = (np.stack(nudged, axis=1) - error[:, None]) / 1e-6  # [S, 8, N]
        scale = FIELD_DOUBT + np.median(np.abs(error), axis=1, keepdims=True)
        weighted = slopes * (in_view * INDEPENDENT / POINTS / (scale**2 + error**2))[:, None]
        normal = weighted @ slopes.swapaxes(1, 2) + np.eye(8) / doubts[:, None] ** 2
        normal[:, 3:6, 3:6] += 1e3 * x[:, 3:6, None] * x[:, None, 3:6]  # It stays a unit heading.
        gradient = weighted @ error[..., None] + ((x - prior) / doubts**2)[..., None]
        x = x - np.linalg.solve(normal, gradient)[..., 0]
        x[:, 3:6] = unit(x[:, 3:6])
    # What the rotation no longer explains of the picture's motion, the translation does.
    yaw, pitch, _ = (turn - x[:, :3]).T
    length = (x[:, 3:6] * (step + np.column_stack([yaw, -pitch, 0 * yaw]))).sum(axis=1)
    return np.hstack([x[:, 3:6] * np.abs(length)[:, None], np.degrees(x[:, :3])])
