"""Defines the head that turns the transformer's coarse outputs into corrections for each pixel.

It is ours, and goes with `matching`. It looks only at a few pixels around each, so it serves scenes
of any size. Axes: N views, H and W pixels, C channels.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from sdm_jax.layers.transformer import Dense

HIDDEN = 24
# Colours enter as their difference from the local mean, times this. A correction can then follow
# an edge or sharpen it, and cannot depend on the colour itself.
CONTRAST = 10.0


class Refiner(nn.Module):
    """An MLP on each pixel and its four neighbours. Its output starts at 0."""

    @nn.compact
    def __call__(self, coarse: jax.Array, frames: jax.Array, cues: jax.Array) -> jax.Array:
        """Returns outputs [N, H, W, C], given `coarse` ones of that shape, RGB and the cues."""
        detail, edges = CONTRAST * (frames - _around(frames)), 4 * (cues - _around(cues))
        texture = _around(jnp.abs(detail).mean(axis=-1, keepdims=True))
        x = jnp.concatenate([coarse, detail, texture, cues, edges], axis=-1)
        x = nn.gelu(Dense(HIDDEN, jnp.float32, name="pixel")(x))
        x += nn.gelu(Dense(HIDDEN, jnp.float32, name="neighbours")(_around(x)))
        return Dense(coarse.shape[-1], jnp.float32, gain=0, name="out")(
            jnp.concatenate([x, detail], axis=-1)
        )


def _around(images: jax.Array) -> jax.Array:
    """Returns the mean of each pixel's four neighbours, [N, H, W, C]. The border repeats."""
    x = jnp.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)], "edge")
    return (x[:, :-2, 1:-1] + x[:, 2:, 1:-1] + x[:, 1:-1, :-2] + x[:, 1:-1, 2:]) / 4
