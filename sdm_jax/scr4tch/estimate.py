"""Holds what matching has estimated of a clip, which a model with `matching` then corrects.

Axes: N views, of which c are contexts; h and w pixels.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sdm_jax.scr4tch.geometry import Camera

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
