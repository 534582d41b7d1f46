"""What a token means to matching and warping: a displacement of every patch.

    primary     u(x) = polynomial(x)                    smooth, over the whole frame
    residual    u(x) = sigmoid(mask(x)) * affine(x)     one region, with a sharp edge

Neither can do the other's work, so even unlabelled clips teach the two tokens their roles.

Axes: N patches, D width, K functions of a place. Displacements are (right, down), in frames.
"""

import jax
import jax.numpy as jnp
import numpy as np

from sdm_jax.sdm.matching.grid import AFFINE, LOGIT_UNIT, UNIT, cosines, degrees, polynomials


def polynomial_field(coefficients: jax.Array, patches: int) -> jax.Array:
    """[..., N, 2], from [..., 2 K]: those of the displacement to the right, and then down."""
    by_axis = coefficients.reshape(*coefficients.shape[:-1], 2, -1)
    basis = UNIT * polynomials(patches, by_axis.shape[-1])
    return jnp.einsum("nk,...ak->...na", basis, by_axis, precision="highest")


def mask_logits(residual: jax.Array, patches: int) -> jax.Array:
    """[..., N], from residual tokens [..., D]."""
    coefficients = residual[..., 2 * AFFINE :]
    return LOGIT_UNIT * coefficients @ cosines(patches, coefficients.shape[-1]).T


def residual_field(residual: jax.Array, patches: int) -> jax.Array:
    """[..., N, 2], from residual tokens [..., D]: 6 numbers of affine motion, then the mask's."""
    mask = jax.nn.sigmoid(mask_logits(residual, patches))
    return mask[..., None] * polynomial_field(_about_centre(residual, mask, -1), patches)


def residual_token(affine: jax.Array, logits: jax.Array, width: int) -> jax.Array:
    """[..., D], from an affine field's coefficients [..., 6] and a mask's logits [..., N].

    The token gives the motion about the mask's centre, so that it holds the region's own step.
    """
    patches = logits.shape[-1]
    mask = logits @ cosines(patches, width - 2 * AFFINE) / (LOGIT_UNIT * patches)
    token = jnp.concatenate([affine, mask], axis=-1)
    centred = _about_centre(token, jax.nn.sigmoid(mask_logits(token, patches)), 1)
    return jnp.concatenate([centred, mask], axis=-1)


def _about_centre(token: jax.Array, mask: jax.Array, sign: int) -> jax.Array:
    """Moves the origin of a token's affine motion [..., 6] to its mask's centre, or (-1) back."""
    centre = mask @ polynomials(mask.shape[-1], AFFINE)[:, 1:] / (mask.sum(-1)[..., None] + 1e-3)
    affine = token[..., : 2 * AFFINE].reshape(*token.shape[:-1], 2, AFFINE)
    change = sign * (affine[..., 1:] * centre[..., None, :]).sum(axis=-1)
    return jnp.asarray(affine).at[..., 0].add(change).reshape(*token.shape[:-1], 2 * AFFINE)


def mirror_signs(width: int) -> tuple[np.ndarray, np.ndarray]:
    """What a primary and a residual token [D] are multiplied by when left and right are swapped."""

    def of_field(count: int) -> np.ndarray:
        return np.outer([-1, 1], (-1) ** degrees(count)[:, 0]).ravel()

    of_mask = (-1) ** degrees(width - 2 * AFFINE)[:, 0]
    return of_field(width // 2), np.concatenate([of_field(AFFINE), of_mask])
