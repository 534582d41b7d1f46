"""A label says what is known about a clip's motion, and so selects the clip's loss."""

import enum


class Label(enum.IntEnum):
    STATIC_SCENE = 0  # Only the camera moves.
    STATIC_CAMERA = 1  # Only objects move.
    UNLABELLED = 2  # Both move, or nothing is known.
