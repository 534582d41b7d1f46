"""Warping, which is ours and not the paper's: a predictor that moves features and changes none.

Axes: N patches, C channels.
"""

import math
from collections.abc import Callable

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp

from sdm_jax.layers.transformer import Dense
from sdm_jax.sdm.matching.grid import COEFFICIENTS, places
from sdm_jax.sdm.matching.matches import brightness, sample


class Displacement(nn.Module):
    """The field that a token stands for."""

    field: Callable[[jax.Array, int], jax.Array]  # one of `fields.py`
    fitted: bool  # whether the tokens come from the extractors of `fitting.py`

    @nn.compact
    def __call__(self, tokens: jax.Array, patches: int) -> jax.Array:
        """[..., D] to [..., N, 2]."""
        if not self.fitted:
            tokens = Dense(COEFFICIENTS, jnp.float32, gain=1e-4, name="coefficients")(tokens)
        return self.field(tokens, patches)


@jax.named_scope("warping")
def warp(features: jax.Array, displacement: jax.Array, cells: int) -> jax.Array:
    """Features [..., N, C] after they have moved by [..., N, 2], given where they arrive.

    Their last `cells`² channels are brightness, which moves sample by sample.
    """
    one = jnp.vectorize(lambda f, u: _warp(f, u, cells), signature="(n,c),(n,2)->(n,c)")
    return one(features.astype(jnp.float32), displacement)


def _warp(features: jax.Array, displacement: jax.Array, cells: int) -> jax.Array:
    patches, channels = features.shape
    side = math.isqrt(patches)
    origin = jnp.clip((places(patches) - displacement) * side - 0.5, 0, side - 1)
    right, down = (_linear_weights(origin[:, axis], side) for axis in range(2))
    weights = (down[:, :, None] * right[:, None]).reshape(patches, patches)
    moved = weights @ features[:, : channels - cells**2]
    if not cells:
        return moved

    size = side * cells
    dense = jax.image.resize(displacement.T.reshape(2, side, side), (2, size, size), "linear")
    image = sample(brightness(features, cells), *places(size**2).T.reshape(2, size, size) - dense)
    samples = einops.rearrange(image, "(h y) (w x) -> (h w) (y x)", h=side, w=side)
    return jnp.concatenate([moved, samples], axis=1)


def _linear_weights(position: jax.Array, side: int) -> jax.Array:
    """[N, side]: the share that each of positions [N] takes of each whole position."""
    return jnp.maximum(1 - jnp.abs(position[:, None] - jnp.arange(side)), 0)
