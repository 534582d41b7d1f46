"""Turns a shot's motion over time into its tags. It needs only NumPy.

The camera's apparent motion is pan right, tilt up, zoom in and roll clockwise, in that order.
Lengths are in sides of a square with the picture's area, so that its shape does not matter. Zoom is
the growth of the logarithm of the picture's scale, roll is in radians, and all are per second.

Axes: S transitions.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

STATIC, UNKNOWN = "static", "unknown"
# The positive direction of each axis, and then the negative one of each.
APPARENT = (
    *("pan_right", "tilt_up", "zoom_in", "roll_right"),
    *("pan_left", "tilt_down", "zoom_out", "roll_left"),
)
TRAVELS = ("right", "down", "forward", "left", "up", "backward")
_SIDEWAYS = itertools.product(("pan", "truck", "arc", "roll"), ("left", "right"))
_UPRIGHT = itertools.product(("tilt", "pedestal"), ("up", "down"))
_INWARDS = itertools.product(("dolly", "zoom"), ("in", "out"))
MOVES = tuple(map("_".join, (*_SIDEWAYS, *_UPRIGHT, *_INWARDS)))
# How far a unit of each axis moves the picture's points. Zoom and roll leave its middle in place.
REACH = np.array([1, 1, 0.5, 0.5])

# A move is faster than MIN_SPEED, or else keeps to one direction until it has gone MIN_TOTAL.
MIN_SPEED, MIN_TOTAL = 0.015, np.array([0.08, 0.08, 0.025, 0.08])
LONGEST = 10  # A longer shot is allowed no slower a move than one of this many seconds.
MIN_RELATIVE = 0.35  # A further move is named if it is at least this fraction of the strongest.
MIN_TRAVEL = 0.7  # A pan or a tilt is a translation if that is this many times its rotation.
MIN_ARC = 0.45  # In an arc, travel and rotation are each at least this fraction of the other.
MIN_FOLLOWING = 0.6  # the mean cosine between the motions of a tracked object and the camera
MIN_PARALLAX = 0.12  # A zoom is a dolly if it bends the picture by this fraction of its motion.
SMOOTHING = 1.0  # seconds; what is quicker than this is shake
SEGMENT = 2.0  # seconds; `camera_sequence` names the strongest move of each such span
# A hand shakes a camera by more than the first of these, plus the second times its speed.
HANDHELD = (0.008, 0.1)
# A tag is right with odds of up to the first of these, which are even at its threshold, and grow
# as the second power of the distance from it.
ODDS = (15, 2)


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
    moves: str = UNKNOWN
    steadiness: str = UNKNOWN
    tracking: bool | None = None


class Measures(NamedTuple):
    """A shot's motion, per second.

    Attributes:
        affine: The background's motion [S, 6]: to the right and its slopes in x and y, then down.
        pose: The camera's translation in scene distances, and its rotation in radians, [S, 6].
        objects: The main object's motion [S, 2] against the background, right and down.
        moving: The evidence that something moves, of which more than 1 is enough.
        extent: The picture's width and height.
        parallax: The speed of the motion that no rotation or zoom explains, if that is known.
    """

    affine: np.ndarray
    pose: np.ndarray
    objects: np.ndarray
    moving: float
    extent: np.ndarray = np.ones(2)
    parallax: float = math.inf


def transitions_by_shot(
    bounds: Sequence[float], times: np.ndarray, wanted: np.ndarray
) -> list[np.ndarray]:
    """Returns the indices of each shot's transitions, among those that are `wanted` [S].

    Args:
        bounds: The times at which the shots start, and at which the last one ends.
        times: The time of each frame, [S + 1].
        wanted: Which transitions to keep. None of them may span an edit.
    """
    middles = ((times[:-1] + times[1:]) / 2)[wanted]
    return np.split(np.flatnonzero(wanted), np.searchsorted(middles, bounds[1:-1]))


def tags_of(shot: Measures, fps: float) -> Tags:
    """Tags a shot that has `fps` transitions a second. One with none gets `unknown`."""
    if not (seconds := len(shot.affine) / fps):
        return Tags()
    width = round(SMOOTHING * fps)
    camera, smooth = _apparent(shot.affine), _apparent(_moving_average(shot.affine, width))
    strengths = _strengths(smooth, seconds)
    pose = _by_direction(_moving_average(shot.pose, width))
    moves = _moves(strengths, pose, shot.parallax)
    segments = np.array_split(smooth, max(round(seconds / SEGMENT), 1))
    sequence = (_ranked(_strengths(x, seconds))[0] for x in segments)
    # Rotation and translation are told apart by parallax, so a small travel is only noise.
    travel = dict(zip(TRAVELS, pose[[0, 1, 2, 6, 7, 8]], strict=True))
    floor = max(MIN_SPEED, MIN_RELATIVE * max(strengths.values(), default=math.inf))
    travels = _ranked({name: x for name, x in travel.items() if x > floor}, "")

    units = np.array([*shot.extent, 1, 1])  # The columns are in the picture's widths and heights.
    speed = length(camera / units * REACH).mean()
    shake = length((camera - smooth) / units * REACH).mean()
    is_handheld = _jitter(camera) > HANDHELD[0] + HANDHELD[1] * speed
    confidence = _probability(_clearness(smooth, seconds).max()) * _probability(shot.moving)
    numbers = [speed, length(shot.objects).mean(), *camera.mean(axis=0) / units, shake, confidence]
    return Tags._make(
        [
            "+".join(_ranked(strengths)),
            "moving" if shot.moving > 1 else "still",
            *(round(float(x), 4) + 0.0 for x in numbers),  # Adding 0 turns -0.0 into 0.0.
            ">".join(name for name, _ in itertools.groupby(sequence)),
            "+".join(travels),
            "+".join(_ranked(moves)[:3]),
            "handheld" if is_handheld else "smooth" if moves else "fixed",
            bool(moves and shot.moving > 1 and _follows(shot)),
        ]
    )


def _apparent(affine: np.ndarray) -> np.ndarray:
    """Returns pan, tilt, zoom and roll [S, 4]. The picture moves against the camera.

    Parallax stretches and shears the picture along one axis. A zoom and a roll change both axes
    alike, so each is what the two have in common.
    """
    right, right_by_x, right_by_y, down, down_by_x, down_by_y = affine.T
    a, b = np.array([right_by_x, right_by_y]), np.array([down_by_y, -down_by_x])
    common = np.sign(a) * np.minimum(np.abs(a), np.abs(b)) * (a * b > 0)
    zoom, roll = common[0], common[1] * (np.abs(common[1]) > np.abs(a - b)[1])
    return np.column_stack([-right, down, zoom, roll])


def _clearness(camera: np.ndarray, seconds: float) -> np.ndarray:
    """Returns each direction's motion [8] over the least that counts in a shot so long."""
    speeds = _by_direction(camera)
    steady = speeds - 2 * np.roll(speeds, 4)
    return np.maximum(speeds / MIN_SPEED, steady * min(seconds, LONGEST) / np.tile(MIN_TOTAL, 2))


def _strengths(camera: np.ndarray, seconds: float) -> dict[str, float]:
    """Returns how fast each apparent move shifts the picture. There and back counts as both."""
    strengths = _by_direction(camera) * np.tile(REACH, 2)
    clear = _clearness(camera, seconds) > 1
    return {APPARENT[i]: strengths[i] for i in np.flatnonzero(clear)}


def _moves(apparent: dict[str, float], pose: np.ndarray, parallax: float) -> dict[str, float]:
    """Renames apparent moves by what the camera did, given its mean `pose` [12] by direction."""
    right, down, _, turn_right, turn_up, _, left, up, _, turn_left, turn_down, _ = pose
    steps = dict(right=right, left=left, up=up, down=down)
    turns = dict(right=turn_right, left=turn_left, up=turn_up, down=turn_down)
    moves = {}
    for name, strength in apparent.items():
        kind, way = name.split("_")
        if kind == "zoom" and parallax > MIN_PARALLAX * strength:
            kind = "dolly"
        elif kind in ("pan", "tilt") and steps[way] > MIN_TRAVEL * turns[way]:
            kind = "truck" if kind == "pan" else "pedestal"
        moves[f"{kind}_{way}"] = strength
    # In an arc, the camera turns against its travel, and so its subject hardly seems to move.
    for way, back in [("right", "left"), ("left", "right")]:
        step, turn = steps[way] - 3 * steps[back], turns[back] - 3 * turns[way]
        if min(step, turn) > max(MIN_SPEED, MIN_ARC * max(step, turn)):
            moves[f"arc_{way}"] = max(
                step, moves.pop(f"truck_{way}", 0), moves.pop(f"pan_{back}", 0)
            )
    return moves


def _jitter(camera: np.ndarray) -> float:
    """Returns the typical jerk across the camera's way. Repeated frames only jerk along it."""
    jerks, way = np.diff(camera * REACH, 2, axis=0), (camera * REACH).mean(axis=0)
    across = jerks - np.outer(jerks @ way, way) / (way @ way + MIN_SPEED**2)
    return float(np.median(length(across))) if len(across) else 0.0


def _follows(shot: Measures) -> bool:
    """Returns whether the main object moves the way that the camera does."""
    camera = -shot.affine[:, [0, 3]]
    return (shot.objects * camera).sum() > MIN_FOLLOWING * length(shot.objects) @ length(camera)


def length(vectors: np.ndarray) -> np.ndarray:
    return np.linalg.norm(vectors, axis=-1)


def _ranked(strengths: dict[str, float], none: str = STATIC) -> list[str]:
    """Returns the names from the strongest down, without those that are weak beside it."""
    names = sorted(strengths, key=lambda name: -strengths[name])
    return [x for x in names if strengths[x] > MIN_RELATIVE * strengths[names[0]]] or [none]


def _by_direction(motion: np.ndarray) -> np.ndarray:
    """Returns the mean speed [2 K] in each direction of motion [S, K]: positive, then negative."""
    return np.hstack([motion, -motion]).clip(0).mean(axis=0)


def _moving_average(rows: np.ndarray, width: int) -> np.ndarray:
    """Averages each of rows [S, K] with its neighbours, over the same `width` at the ends too."""
    width = min(max(width, 1), len(rows))
    means = np.lib.stride_tricks.sliding_window_view(rows, width, axis=0).mean(axis=-1)
    return np.pad(means, [((width - 1) // 2, width // 2), (0, 0)], "edge")


def _probability(ratio: float) -> float:
    """Returns the chance that a tag is right, given its measure over its threshold."""
    odds = 1 / max(min(ratio, 1 / max(ratio, 1e-9)) ** ODDS[1], 1 / ODDS[0])
    return odds / (1 + odds)
