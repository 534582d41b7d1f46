"""Cuts square images into patches, and gives the patches their positions and splits.

Axes: H and W pixels, P patches, C channels, D width.
"""

import math

import einops
import jax
import jax.numpy as jnp
import numpy as np


def patchify(images: jax.Array, size: int) -> jax.Array:
    """Cuts images [..., H, W, C] into patches [..., P, size² C], row by row."""
    return einops.rearrange(images, "... (r y) (s x) c -> ... (r s) (y x c)", y=size, x=size)


def unpatchify(patches: jax.Array, size: int) -> jax.Array:
    """Joins patches [..., P, size² C] into square images [..., H, W, C]."""
    rows = math.isqrt(patches.shape[-2])
    pattern = "... (r s) (y x c) -> ... (r y) (s x) c"
    return einops.rearrange(patches, pattern, r=rows, y=size, x=size)


def resize(images: jax.Array, height: int, width: int) -> jax.Array:
    """Resizes images [..., H, W, C] bilinearly. Images of that size already stay as they are."""
    return jax.image.resize(images, (*images.shape[:-3], height, width, images.shape[-1]), "linear")


def positions(side: int, width: int) -> np.ndarray:
    """Returns 2D sine and cosine embeddings [P, D] for a grid of `side` by `side` patches.

    Half a period spans the whole image at the lowest frequency, and one patch at the highest.
    """
    frequencies = np.pi / side * np.geomspace(1, side, width // 4)
    angles = (np.indices((side, side)).reshape(2, -1).T[..., None] + 0.5) * frequencies
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=-1, dtype="f4").reshape(-1, width)


def split_patches(quadrants: jax.Array, side: int) -> jax.Array:
    """Returns the indices [2, P / 2] of the patches in splits A and B.

    `quadrants` is an order of the four quadrants. The first two make split A, and the last two B.
    """
    by_quadrant = einops.rearrange(
        np.arange(side * side), "(a r b s) -> (a b) (r s)", a=2, b=2, r=side // 2
    )
    return jnp.asarray(by_quadrant)[quadrants].reshape(2, -1)
