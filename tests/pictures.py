"""Clips whose motion is known, cut from a photograph that no model has trained on."""

import functools

import numpy as np
from matplotlib import cbook
from PIL import Image
from scipy import ndimage


@functools.cache
def photograph():
    """Matplotlib's sample portrait, which is in the public domain."""
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        return Image.open(file).convert("RGB")


def filmed(right=0.0, down=0.0, zoom=0.0, frames=3, size=(320, 240)):
    """A view that slides by these shares of its width, and narrows by `zoom`, at each frame."""
    views = []
    for t in np.arange(frames) - (frames - 1) / 2:
        half = np.array(size) / 2 / (1 + zoom) ** t
        centre = np.array([256, 280]) + t * size[0] * np.array([right, down])
        box = (*(centre - half), *(centre + half))
        views.append(photograph().resize(size, Image.Resampling.BICUBIC, box))
    return np.array(views)


def clouds(size, seed=0):
    """Grey noise with detail at every scale, [size, size], with a deviation of 1."""
    noise = np.random.default_rng(seed).normal(size=(4, size, size))
    total = sum(
        s * ndimage.gaussian_filter(x, s) for s, x in zip((1.5, 3, 6, 12), noise, strict=True)
    )
    return ((total - total.mean()) / total.std()).astype(np.float32)


def with_mover(frames, right, down, side=70):
    """The same frames, with a card in front that moves by these pixels at each."""
    card = (128 + 60 * np.dstack([clouds(side, seed) for seed in range(3)])).clip(0, 255)
    frames = frames.copy()
    for t, frame in enumerate(frames):
        top, left = 85 + t * down, 125 + t * right
        frame[top : top + side, left : left + side] = card
    return frames


def pan(seed, frames=20):
    """Frames of 64 x 48 pixels, which slide over smooth colours."""
    blocks = np.random.default_rng(seed).integers(0, 256, (6, 16, 3), dtype=np.uint8)
    wide = np.asarray(Image.fromarray(blocks).resize((128, 48), Image.Resampling.BICUBIC))
    return [wide[:, 3 * t : 3 * t + 64] for t in range(frames)]
