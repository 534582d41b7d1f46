"""Says which part of a video's frame a model reconstructs, and at what size."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from sdm_jax.scr4tch.cues import SHRINK
from sdm_jax.video.images import resize_image
from sdm_jax.video.sizes import Size

SCENE_PIXELS = 256 * 144  # The scene of a whole frame has at most about this many pixels.
MIN_SIDE, MAX_SIDE = 32, 1152  # Its sides stay within these, even if that stretches a thin frame.


class Framing(NamedTuple):
    """The central square at `size` pixels or, for a model with `matching`, the `whole` frame."""

    size: int
    whole: bool

    def crop(self, image: np.ndarray) -> np.ndarray:
        """Returns the part of an image [H, W, ...] that the model sees, at its own resolution."""
        return image if self.whole else middle_square(image)

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """Crops and resizes a uint8 image [H, W, 3] for the model."""
        if not self.whole:
            return square(image, self.size)
        sides = np.array(image.shape[1::-1])
        scale = max(min(math.sqrt(SCENE_PIXELS / sides.prod()), 1), MIN_SIDE / sides.min())
        width, height = SHRINK * (scale * sides).round().clip(max=MAX_SIDE).astype(int)
        return np.array(resize_image(Image.fromarray(image), (height, width)))


def middle_square(image: np.ndarray) -> np.ndarray:
    """Crops an image [H, W, ...] to its central square [S, S, ...], where S is its shorter side."""
    side = min(image.shape[:2])
    top, left = ((x - side) // 2 for x in image.shape[:2])
    return image[top : top + side, left : left + side]


def square(image: np.ndarray, size: Size) -> np.ndarray:
    """Crops a uint8 image [H, W, 3] to its central square and resizes it to [size, size, 3]."""
    return np.array(resize_image(Image.fromarray(middle_square(image)), size))
