"""Makes all the random choices that the loss needs for one training clip."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from sdm_jax.scr4tch import patches
from sdm_jax.scr4tch.model import Scr4tch

NO_MOTION = 0.25  # With this probability, a clip keeps no motion token.


class Draws(NamedTuple):
    """The random choices for one clip, whose frames have P patches each."""

    reference: jax.Array  # int []: the index of the reference view
    splits: jax.Array  # int [2, P / 2]: the patches of splits A and B
    kept: jax.Array  # int []: how many motion tokens nested dropout keeps
    geometry_split: jax.Array  # int []: the split whose cameras place and render the Gaussians
    routed: jax.Array  # bool []: whether the undeformed render sends gradients to the cameras
    single_view: jax.Array  # int []: the view on which depth consistency is measured
    augmentation: jax.Array  # the random key of the augmentation
    background: jax.Array  # the random key of the noise behind the Gaussians

    @classmethod
    def of(cls, key: jax.Array, model: Scr4tch, views: int, nested_dropout: bool) -> Self:
        """Draws the choices for a clip. Without `nested_dropout`, every motion token is kept."""
        first, augmentation, background = jax.random.split(key, 3)
        u = jax.random.uniform(first, (10,))
        nested = jnp.where(u[0] < NO_MOTION, 0, (model.motion_tokens + 1) ** u[1]).astype(int)
        return cls(
            reference=(views * u[2]).astype(int),
            splits=patches.split_patches(jnp.argsort(u[6:]), model.side),
            kept=nested if nested_dropout else jnp.array(model.motion_tokens),
            geometry_split=(2 * u[3]).astype(int),
            routed=u[4] < 0.5,
            single_view=(views * u[5]).astype(int),
            augmentation=augmentation,
            background=background,
        )
