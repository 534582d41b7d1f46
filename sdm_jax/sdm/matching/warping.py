"""Warping is a predictor that moves features without changing them. It is ours, not the paper's.

Axes: N patches, C channels, D width.
"""

import math
from collections.abc import Callable

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp

from sdm_jax.layers.grid import COEFFICIENTS, places
from sdm_jax.layers.transformer import Dense
from sdm_jax.sdm.matching.matches import brightness, sample


class Displacement(nn.Module):
    """Turns a token into the displacement of every patch.

    Attributes:
        field: The function of `fields.py` that turns coefficients into displacements.
        fitted: Whether the tokens come from the extractors of `fitting.py`, and so are coefficients
            already. If not, a dense layer projects them to coefficients.
    """

    field: Callable[[jax.Array, int], jax.Array]
    fitted: bool

    @nn.compact
    def __call__(self, tokens: jax.Array, patches: int) -> jax.Array:
        """Returns the displacements [..., N, 2] of tokens [..., D]."""
        if not self.fitted:
            tokens = Dense(COEFFICIENTS, jnp.float32, gain=1e-4, name="coefficients")(tokens)
        return self.field(tokens, patches)


@jax.named_scope("warping")
def warp(features: jax.Array, displacement: jax.Array, cells: int) -> jax.Array:
    """Returns the features after they have moved.

    Args:
        features: The features [..., N, C] before the move.
        displacement: How far the content that arrives at each patch has moved, [..., N, 2].
        cells: The number of brightness samples along a patch's side. The last `cells`² channels are
            brightness, which moves sample by sample.
    """
    warp_maps = jnp.vectorize(lambda f, u: _warp(f, u, cells), signature="(n,c),(n,2)->(n,c)")
    return warp_maps(features.astype(jnp.float32), displacement)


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
    source = brightness(features, cells)
    x, y = places(size**2).T.reshape(2, size, size) - dense
    image = sample(source, x, y)
    samples = einops.rearrange(image, "(h y) (w x) -> (h w) (y x)", h=side, w=side)
    return jnp.concatenate([moved, samples], axis=1)


def _linear_weights(position: jax.Array, side: int) -> jax.Array:
    """Returns the weights [N, side] that interpolate linearly at each of the positions [N]."""
    return jnp.maximum(1 - jnp.abs(position[:, None] - jnp.arange(side)), 0)
