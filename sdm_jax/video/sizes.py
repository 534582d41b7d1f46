"""The size of a frame in pixels, which is the side of a square, or a height and a width."""

from collections.abc import Sequence

Size = int | Sequence[int]


def height_and_width(size: Size) -> tuple[int, int]:
    height, width = size if isinstance(size, Sequence) else (size, size)
    return height, width


def longer_side(size: Size) -> int:
    """Returns the side at which a scene is rendered. It is then resized whole, as a video is."""
    return max(height_and_width(size))
