"""Scores the motion that was read from clips against their true motion.

Axes: M transitions.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

LARGE_ROTATION = 2.0  # Rotations of fewer degrees than this are not scored.
LARGE_DISPLACEMENT = 0.015  # Nor are objects that move less than this fraction of the width.
NAMES = ("turn_error", "turn_sign", "heading_30", "object_45", "still_turn_deg")

# A motion holds that of the "camera" [M, 6] and that of the "object" [M, 2 or more].
Motion = dict[str, np.ndarray]


def scores(pairs: Sequence[tuple[Motion, Motion]]) -> dict[str, float | None]:
    """Computes the metrics in NAMES over all transitions of the clips.

    Args:
        pairs: Each clip's true motion, and the motion that was read from it.

    Returns:
        These metrics, each of which is None if no transition bears on it:
            turn_error: The median of the rotation's error over its size, for large rotations.
            turn_sign: The fraction of large yaws, pitches and rolls that have the right sign.
            heading_30: The fraction of the camera's translations that point within 30 degrees.
            object_45: The fraction of large object displacements that point within 45 degrees.
            still_turn_deg: The median rotation, in degrees, that is read for a fixed camera.
    """
    true, read = _known(pairs, "camera", 6)
    rotations = Rotation.from_euler("YXZ", true[:, 3:], degrees=True)
    read_rotations = Rotation.from_euler("YXZ", read[:, 3:], degrees=True)
    size = np.degrees(rotations.magnitude())
    error = np.degrees((rotations.inv() * read_rotations).magnitude())
    same_sign = np.sign(true[:, 3:]) == np.sign(read[:, 3:])
    translated, still = true[:, :3].any(axis=1), ~true.any(axis=1)
    displacements, read_displacements = _known(pairs, "object", 2)
    moved = np.linalg.norm(displacements, axis=1) > LARGE_DISPLACEMENT
    values: list[tuple[Callable[[np.ndarray], Any], np.ndarray]] = [
        (np.median, error[size > LARGE_ROTATION] / size[size > LARGE_ROTATION]),
        (np.mean, same_sign[np.abs(true[:, 3:]) > LARGE_ROTATION]),
        (np.mean, _within(30, true[translated, :3], read[translated, :3])),
        (np.mean, _within(45, displacements[moved], read_displacements[moved])),
        (np.median, error[still]),
    ]
    return {
        name: float(average(x)) if len(x) else None
        for name, (average, x) in zip(NAMES, values, strict=True)
    }


def _known(
    pairs: Sequence[tuple[Motion, Motion]], subject: str, columns: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the true and the read motion [M, columns] of the transitions with a known truth."""
    rows = []
    for true, read in pairs:
        if subject in true:
            rows.append(np.hstack([true[subject], read[subject][:, :columns]]))
    table = np.concatenate([np.empty((0, 2 * columns)), *rows])
    table = table[np.isfinite(table[:, :columns]).all(axis=1)]
    return table[:, :columns], table[:, columns:]


def _within(degrees: float, true: np.ndarray, read: np.ndarray) -> np.ndarray:
    """Returns whether each read vector points within `degrees` of the true one.

    A reversed vector is wrong, and so is one of no length.
    """
    lengths = np.linalg.norm(true, axis=1) * np.linalg.norm(read, axis=1)
    return (true * read).sum(axis=1) > np.cos(np.radians(degrees)) * lengths
