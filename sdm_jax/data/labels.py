"""What is known about a clip's motion. The label picks the clip's loss."""

import enum


class Label(enum.IntEnum):
    STATIC_SCENE = 0  # only the camera moves
    STATIC_CAMERA = 1  # only objects move
    UNLABELLED = 2  # both move, or nothing is known
