"""Textures with the statistics of natural images: generated dead leaves, or crops of photographs.

A texture is stored with its mipmaps, largest first, as one uint32 of packed RGB for each texel.
"""

import functools
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from sdm_jax.video.images import read_image

SIDE = 256  # the side of the largest mipmap, in texels
LEVELS = 8  # mipmaps, each half the side of the last
TEXELS = sum((SIDE >> level) ** 2 for level in range(LEVELS))  # in one texture
GENERATED = 512  # textures for each split; every surface tints, rotates and scales its own
LEAF_RADIUS = (2.5, 110.0)  # in texels


@functools.lru_cache(GENERATED)
def dead_leaves(split: int, index: int) -> np.ndarray:
    """Generates a texture of opaque, overlapping shapes, whose radius r has the density 1 / r³.

    Args:
        split: The position of the split in `SPLITS`.
        index: The texture's number within the split.
    """
    rng = np.random.default_rng([split, index, 2])
    count = int(np.exp(rng.uniform(np.log(30), np.log(1200))))
    smallest = LEAF_RADIUS[0] * rng.uniform(1, 2) * np.sqrt(1200 / count) ** 0.7
    radii = rng.uniform(LEAF_RADIUS[1] ** -2, smallest**-2, count) ** -0.5
    base, tint = rng.uniform(80, 175), rng.uniform(3, 40)
    colours = base + rng.normal(0, 45, (count, 1)) + rng.normal(0, tint, (count, 3))
    # Manufactured things have parallel edges, along which a match between patches can slide.
    aligned = rng.uniform() < 0.4

    image = Image.new("RGB", (SIDE, SIDE), (int(base),) * 3)
    canvas = ImageDraw.Draw(image)
    for radius, colour in zip(radii, colours.clip(0, 255).astype(int), strict=True):
        corners = 4 if aligned else rng.choice([3, 4, 12])
        angles = 2 * np.pi * (np.arange(corners) + 0.5) / corners
        stretch = np.exp(rng.normal(0, 0.9 if aligned else 0.4))
        outline = radius * (stretch * np.cos(angles) + 1j * np.sin(angles) / stretch)
        outline *= 1 if aligned else np.exp(2j * np.pi * rng.uniform())
        outline += complex(*rng.uniform(0, SIDE, 2))
        canvas.polygon([(point.real, point.imag) for point in outline], tuple(colour))
    pixels = np.asarray(image, np.float32) + _noise(rng)[..., None]
    return _with_mipmaps(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)))


def photograph(path: Path, rng: np.random.Generator) -> np.ndarray:
    """Returns a texture made from a random square crop of a photograph."""
    image = read_image(path)
    side = min(image.size) * rng.uniform(0.4, 1)
    left, top = (rng.uniform(0, length - side) for length in image.size)
    box = (left, top, left + side, top + side)
    return _with_mipmaps(image.resize((SIDE, SIDE), Image.Resampling.BICUBIC, box))


def _noise(rng: np.random.Generator) -> np.ndarray:
    """Returns shading and grain [SIDE, SIDE], as the sum of noise at six scales."""
    total = np.zeros((SIDE, SIDE), np.float32)
    for cells in (4, 8, 16, 32, 64, 128):
        layer = Image.fromarray(rng.normal(0, rng.uniform(0, 10), (cells, cells)).astype("f"))
        total += np.asarray(layer.resize((SIDE, SIDE), Image.Resampling.BICUBIC))
    return total


def _with_mipmaps(image: Image.Image) -> np.ndarray:
    levels = [image.reduce(2**level).convert("RGBA").tobytes() for level in range(LEVELS)]
    return np.frombuffer(b"".join(levels), "<u4")
