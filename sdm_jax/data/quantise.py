"""Quantises features to int8, with a scale for each frame and channel."""

import jax
import jax.numpy as jnp


def quantise(features: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Quantises features [..., N, C] to int8 codes [..., N, C] and float32 scales [..., C].

    `codes * scales[..., None, :]` is within half a scale of the features.
    """
    features = features.astype(jnp.float32)
    scales = jnp.abs(features).max(axis=-2) / 127
    codes = jnp.round(features / jnp.where(scales > 0, scales, 1)[..., None, :])
    return codes.astype(jnp.int8), scales
