"""Turns a shot's motion over time into its tags. It needs only NumPy.

The camera's motion is how it looks: pan right, tilt up, zoom in and roll clockwise, in that order.
Pan and tilt are in frames per second, zoom is the growth of the logarithm of the picture's scale
per second, and roll is in radians per second.

Axes: S transitions.
"""

import itertools
from typing import NamedTuple

import numpy as np

STATIC, UNKNOWN = "static", "unknown"
# The positive direction of each axis, and then the negative one of each.
MOVES = (
    *("pan_right", "tilt_up", "zoom_in", "roll_right"),
    *("pan_left", "tilt_down", "zoom_out", "roll_left"),
)
TRAVELS = ("right", "down", "forward", "left", "up", "backward")
# How far a unit of each axis moves the picture's points. Zoom and roll leave its middle in place.
REACH = np.array([1, 1, 0.5, 0.5])

MIN_SPEED = 0.015  # A slower move, on any axis, is no move.
MIN_RELATIVE = 0.35  # A further move is named if it is at least this fraction of the strongest.
SMOOTHING = 1.0  # seconds; what is quicker than this is shake
SEGMENT = 2.0  # seconds; `camera_sequence` names the strongest move of each such span
# Objects move if their speed, in frames per second, is above MIN_OBJECT_SPEED plus PARALLAX times
# the camera's. A moving camera makes near things slide over far ones.
MIN_OBJECT_SPEED, PARALLAX = 0.003, 0.15


class Tags(NamedTuple):
    """What is said of one shot. docs/tagging.md explains each field."""

    camera: str = UNKNOWN
    objects: str = UNKNOWN
    camera_speed: float | None = None
    object_speed: float | None = None
    pan: float | None = None
    tilt: float | None = None
    zoom: float | None = None
    roll: float | None = None
    shake: float | None = None
    confidence: float = 0.0
    camera_sequence: str = ""
    camera_travel: str = ""


def tags_of(camera: np.ndarray, travel: np.ndarray, objects: np.ndarray, fps: float) -> Tags:
    """Tags a shot. One with no transition gets `unknown`.

    Args:
        camera: The camera's apparent motion [S, 4].
        travel: Its translation [S, 3], right, down and forward, in scene distances per second.
        objects: The speed [S] of the main object against the background, in frames per second.
        fps: The number of transitions per second.
    """
    if not len(camera):
        return Tags()
    smooth = _moving_average(camera, round(SMOOTHING * fps))
    moves = _moves(smooth)
    camera_speed = np.linalg.norm(camera * REACH, axis=1).mean()
    shake = np.linalg.norm((camera - smooth) * REACH, axis=1).mean()
    object_ratio = objects.mean() / (MIN_OBJECT_SPEED + PARALLAX * camera_speed)
    camera_ratio = _by_direction(smooth).max() / MIN_SPEED

    segments = np.array_split(smooth, max(round(len(smooth) / fps / SEGMENT), 1))
    sequence = [name for name, _ in itertools.groupby(_moves(x)[0] for x in segments)]
    # Rotation and translation are told apart by parallax, so a small travel is only noise.
    travelled = _by_direction(travel.mean(axis=0, keepdims=True))
    floor = max(MIN_SPEED, MIN_RELATIVE * max(camera_speed, travelled.max()))
    travels = [TRAVELS[i] for i in np.argsort(-travelled) if travelled[i] > floor]

    confidence = min(_margin(camera_ratio), _margin(object_ratio))
    numbers = [camera_speed, objects.mean(), *camera.mean(axis=0), shake, confidence]
    return Tags._make(
        [
            "+".join(moves),
            "moving" if object_ratio > 1 else "still",
            *(round(float(x), 4) + 0.0 for x in numbers),  # Adding 0 turns -0.0 into 0.0.
            ">".join(sequence),
            "+".join(travels if moves != [STATIC] else []),
        ]
    )


def _moves(camera: np.ndarray) -> list[str]:
    """Names the moves in motion [S, 4], the strongest first. There and back counts as both."""
    speeds = _by_direction(camera)
    strengths = np.where(speeds > MIN_SPEED, speeds * np.tile(REACH, 2), 0)
    ranked = np.argsort(-strengths, kind="stable")
    return [MOVES[i] for i in ranked if strengths[i] > MIN_RELATIVE * strengths.max()] or [STATIC]


def _by_direction(motion: np.ndarray) -> np.ndarray:
    """Returns the mean speed [2 K] in each direction of motion [S, K]: positive, then negative."""
    return np.hstack([motion, -motion]).clip(0).mean(axis=0)


def _moving_average(rows: np.ndarray, width: int) -> np.ndarray:
    """Averages each of rows [S, K] with its neighbours, over the same `width` at the ends too."""
    width = min(max(width, 1), len(rows))
    means = np.lib.stride_tricks.sliding_window_view(rows, width, axis=0).mean(axis=-1)
    return np.pad(means, [((width - 1) // 2, width // 2), (0, 0)], "edge")


def _margin(ratio: float) -> float:
    """Maps a speed over its threshold to 0 at the threshold, and towards 1 on either side."""
    return 1 - (ratio if ratio < 1 else 1 / ratio)
