"""One training clip's random choices."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from sdm_jax.scr4tch import patches
from sdm_jax.scr4tch.model import Scr4tch

NO_MOTION = 0.25  # the chance of keeping no motion token


class Draws(NamedTuple):
    reference: jax.Array  # int [], a view
    splits: jax.Array  # int [2, P / 2], the patches of A and B
    kept: jax.Array  # int [], l
    geometry_split: jax.Array  # int [], whose cameras place and render the Gaussians
    routed: jax.Array  # bool [], b
    single_view: jax.Array  # int []
    augmentation: jax.Array  # a key
    background: jax.Array  # a key

    @classmethod
    def of(cls, key: jax.Array, model: Scr4tch, views: int, nested_dropout: bool) -> Self:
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
