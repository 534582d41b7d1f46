"""Cuts frames to their middle square, so that pixels stay square at the model's size."""

import numpy as np
from PIL import Image

from sdm_jax.video.images import resize_image


def middle_square(image: np.ndarray) -> np.ndarray:
    """Crops an image [H, W, ...] to its central square [S, S, ...], where S is its shorter side."""
    side = min(image.shape[:2])
    top, left = ((x - side) // 2 for x in image.shape[:2])
    return image[top : top + side, left : left + side]


def square(image: np.ndarray, size: int) -> np.ndarray:
    """Crops a uint8 image [H, W, 3] to its central square and resizes it to [size, size, 3]."""
    return np.array(resize_image(Image.fromarray(middle_square(image)), size, size))
