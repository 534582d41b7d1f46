"""Holds what matching has estimated of a clip, and the head with which a network corrects it.

Both are ours. Axes: N views, of which c are contexts; h and w pixels, C channels.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from sdm_jax.layers.transformer import Dense
from sdm_jax.scr4tch.geometry import Camera

HIDDEN = 24  # This is the width of `Refiner`.
# Colours enter it as their difference from the local mean, times this. A correction can then
# follow an edge or sharpen it, and cannot depend on the colour itself.
CONTRAST = 10.0

SHRINK = 2  # The frames that are matched have this many times the scene's pixels along a side.
MEDIAN_DEPTH = 10.0  # An estimate is scaled so that its middle view has about this median depth.
CUES = 3  # `Estimate.cues` has this many channels.


class Estimate(NamedTuple):
    """A clip's cameras, depth and motion, in the axes of its middle view."""

    cameras: Camera  # [N]
    images: Any  # [N, h, w, 3]: the frames at the scene's size, from 0 to 1
    disparity: Any  # [N, h, w]: the inverse of depth
    certainty: Any  # [N, h, w]: 1 where the disparity was measured, and 0 where it is filled in
    mask_logits: Any  # [N, h, w]: positive where a pixel moves
    moves: Any  # [N, c, h, w, 3]: each context's translations to each time, as in `scene.deform`

    @property
    def cues(self) -> jax.Array:
        """What the network reads of each pixel beside its colour, [N, h, w, CUES]."""
        nearness = jnp.log(MEDIAN_DEPTH * self.disparity)
        return jnp.stack([nearness, 2 * self.certainty - 1, self.mask_logits / 2], axis=-1)


class Refiner(nn.Module):
    """Turns the transformer's coarse outputs into corrections for each pixel, which start at 0.

    It is an MLP on a pixel and its neighbours, so it serves scenes of any size.
    """

    @nn.compact
    def __call__(self, coarse: jax.Array, frames: jax.Array, cues: jax.Array) -> jax.Array:
        """Returns outputs [N, h, w, C], given `coarse` ones of that shape, RGB and the cues."""
        detail, edges = CONTRAST * (frames - _around(frames)), 4 * (cues - _around(cues))
        texture = _around(jnp.abs(detail).mean(axis=-1, keepdims=True))
        x = jnp.concatenate([coarse, detail, texture, cues, edges], axis=-1)
        x = nn.gelu(Dense(HIDDEN, jnp.float32, name="pixel")(x))
        x += nn.gelu(Dense(HIDDEN, jnp.float32, name="neighbours")(_around(x)))
        return Dense(coarse.shape[-1], jnp.float32, gain=0, name="out")(
            jnp.concatenate([x, detail], axis=-1)
        )


def _around(images: jax.Array) -> jax.Array:
    """Returns the mean of each pixel's four neighbours, [N, h, w, C]. The border repeats."""
    x = jnp.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)], "edge")
    return (x[:, :-2, 1:-1] + x[:, 2:, 1:-1] + x[:, 1:-1, :-2] + x[:, 1:-1, 2:]) / 4
