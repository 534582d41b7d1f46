"""With matching or warping, a token stands for a field, which gives each patch a displacement:

    primary     u(x) = polynomial(x)                    smooth, over the whole frame
    residual    u(x) = sigmoid(mask(x)) * affine(x)     one region, with a sharp edge

Neither can do the other's work, so even unlabelled clips teach the two tokens their roles. Warping
is a predictor that moves the features by such a field, without changing them.

Axes: N patches, C channels, D width, K basis functions. Displacements are (right, down), as
fractions of the frame's size.
"""

import math
from collections.abc import Callable

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from sdm_jax.layers.grid import (
    AFFINE,
    COEFFICIENTS,
    LOGIT_UNIT,
    UNIT,
    cosines,
    degrees,
    places,
    polynomials,
)
from sdm_jax.layers.transformer import Dense
from sdm_jax.sdm.matching.matches import brightness, sample


def polynomial_field(coefficients: jax.Array, patches: int) -> jax.Array:
    """Returns the displacements [..., N, 2] that polynomial coefficients [..., 2 K] describe.

    The first K coefficients give the displacement to the right, and the rest give that downwards.
    """
    by_axis = coefficients.reshape(*coefficients.shape[:-1], 2, -1)
    basis = UNIT * polynomials(patches, by_axis.shape[-1])
    return jnp.einsum("nk,...ak->...na", basis, by_axis, precision="highest")


def mask_logits(residual: jax.Array, patches: int) -> jax.Array:
    """Returns the logits [..., N] of the masks that residual tokens [..., D] describe."""
    coefficients = residual[..., 2 * AFFINE :]
    return LOGIT_UNIT * coefficients @ cosines(patches, coefficients.shape[-1]).T


def residual_field(residual: jax.Array, patches: int) -> jax.Array:
    """Returns the displacements [..., N, 2] that residual tokens [..., D] describe.

    A token's first 6 numbers are an affine motion, and the rest are the coefficients of its mask.
    """
    mask = jax.nn.sigmoid(mask_logits(residual, patches))
    return mask[..., None] * polynomial_field(_about_centre(residual, mask, -1), patches)


def residual_token(affine: jax.Array, logits: jax.Array, width: int) -> jax.Array:
    """Builds a token [..., D] from affine coefficients [..., 6] and a mask's logits [..., N].

    The token gives the motion about the mask's centre, so it holds the region's own translation.
    """
    patches = logits.shape[-1]
    mask = logits @ cosines(patches, width - 2 * AFFINE) / (LOGIT_UNIT * patches)
    token = jnp.concatenate([affine, mask], axis=-1)
    centred = _about_centre(token, jax.nn.sigmoid(mask_logits(token, patches)), 1)
    return jnp.concatenate([centred, mask], axis=-1)


def _about_centre(token: jax.Array, mask: jax.Array, sign: int) -> jax.Array:
    """Returns a token's affine motion [..., 6] about another origin.

    A `sign` of 1 moves the origin from the frame's centre to the mask's, and -1 moves it back.
    """
    centre = mask @ polynomials(mask.shape[-1], AFFINE)[:, 1:] / (mask.sum(-1)[..., None] + 1e-3)
    affine = token[..., : 2 * AFFINE].reshape(*token.shape[:-1], 2, AFFINE)
    change = sign * (affine[..., 1:] * centre[..., None, :]).sum(axis=-1)
    return jnp.asarray(affine).at[..., 0].add(change).reshape(*token.shape[:-1], 2 * AFFINE)


def mirror_signs(width: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the signs [D] that flip a primary token, and a residual one, from left to right."""

    def field_signs(count: int) -> np.ndarray:
        return np.outer([-1, 1], (-1) ** degrees(count)[:, 0]).ravel()

    mask_signs = (-1) ** degrees(width - 2 * AFFINE)[:, 0]
    return field_signs(width // 2), np.concatenate([field_signs(AFFINE), mask_signs])


class Displacement(nn.Module):
    """Turns a token into the displacement of every patch.

    Attributes:
        field: The function above that turns coefficients into displacements.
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
