"""The scores of readings against true motion. Axes: M transitions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

LARGE_TURN = 2.0  # degrees
LARGE_STEP = 0.015  # of an object, as a share of the frame's width
NAMES = ("turn_error", "turn_sign", "heading_30", "object_45", "still_turn_deg")

Motion = dict[str, np.ndarray]  # "camera" [M, 6] and "object" [M, 2 or more]


def scores(pairs: Sequence[tuple[Motion, Motion]]) -> dict[str, float | None]:
    """From each clip's truth and reading. A score that no transition bears on is None."""
    true, read = _known(pairs, "camera", 6)
    turns, read_turns = (Rotation.from_euler("YXZ", x[:, 3:], degrees=True) for x in (true, read))
    size, error = np.degrees([turns.magnitude(), (turns.inv() * read_turns).magnitude()])
    same_sign = np.sign(true[:, 3:]) == np.sign(read[:, 3:])
    stepped, still = true[:, :3].any(axis=1), ~true.any(axis=1)
    moves, read_moves = _known(pairs, "object", 2)
    moved = np.linalg.norm(moves, axis=1) > LARGE_STEP
    values: list[tuple[Callable[[np.ndarray], Any], np.ndarray]] = [
        (np.median, error[size > LARGE_TURN] / size[size > LARGE_TURN]),
        (np.mean, same_sign[np.abs(true[:, 3:]) > LARGE_TURN]),
        (np.mean, _within(30, true[stepped, :3], read[stepped, :3])),
        (np.mean, _within(45, moves[moved], read_moves[moved])),
        (np.median, error[still]),
    ]
    return {
        name: float(average(x)) if len(x) else None
        for name, (average, x) in zip(NAMES, values, strict=True)
    }


def _known(
    pairs: Sequence[tuple[Motion, Motion]], of: str, columns: int
) -> tuple[np.ndarray, np.ndarray]:
    rows = [np.hstack([true[of], read[of][:, :columns]]) for true, read in pairs if of in true]
    table = np.concatenate([np.empty((0, 2 * columns)), *rows])
    table = table[np.isfinite(table[:, :columns]).all(axis=1)]
    return table[:, :columns], table[:, columns:]


def _within(degrees: float, true: np.ndarray, read: np.ndarray) -> np.ndarray:
    """Whether directions agree. A reversed vector is wrong, and so is one of no length."""
    lengths = np.linalg.norm(true, axis=1) * np.linalg.norm(read, axis=1)
    return (true * read).sum(axis=1) > np.cos(np.radians(degrees)) * lengths
