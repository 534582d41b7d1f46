"""Holds what matching tells the network of a clip's motion. All of it is ours.

With `model.flow_cues`, that is block matching against the reference frame. With `model.matching`,
it is an `Estimate` from optical flow, which the network corrects with a `Refiner`.

Axes: N views, of which c are contexts; H and W pixels of a frame, h and w of its scene; P patches,
C channels.
"""

from typing import Any, NamedTuple

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from sdm_jax.layers.transformer import Dense
from sdm_jax.scr4tch.geometry import Camera

HIDDEN = 24  # This is the width of `Refiner`.
# Colours enter it as their difference from the local mean, times this. A correction can then
# follow an edge or sharpen it, and cannot depend on the colour itself.
CONTRAST = 10.0

SHRINK = 2  # The frames that are matched have this many times the scene's pixels along a side.
MEDIAN_DEPTH = 10.0  # An estimate is scaled so that its middle view has about this median depth.
CUES = 3  # `Estimate.cues` has this many channels.

SOFTNESS = 0.5  # A shift counts 1/e as much once its cost is this fraction above the best.
NOISE = 1e-3  # Differences in cost below this are treated as noise.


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


@jax.named_scope("flow_cues")
def flow_cues(frames: jax.Array, reference: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """Matches each patch against the reference frame, at shifts of up to half a patch.

    Args:
        frames: The clip, [N, H, W, 3].
        reference: The index of the reference frame.
        size: The side of a patch, in pixels.

    Returns:
        Two arrays. The first, [N, P, 6], holds each patch's flow, the spread of that flow, and the
        costs of the best shift and of no shift. The second, [N, P, 2 size²], holds each pixel's
        error under that flow and under no shift.
    """
    reach = size // 2
    shifts = np.indices((2 * reach + 1,) * 2).reshape(2, -1).T - reach
    quadrants = einops.rearrange(frames, "n (a h) (b w) c -> c h w n (a b)", a=2, b=2)
    side = quadrants.shape[1]
    margins = [(0, 0), (reach, reach), (reach, reach), (0, 0)]
    padded = jnp.pad(quadrants[:, :, :, reference], margins)

    def errors_at(shift: Any) -> jax.Array:
        moved = jax.lax.dynamic_slice(padded, (0, *shift, 0), (3, side, side, 4))
        red, green, blue = jnp.square(quadrants - moved[:, :, :, None])
        return (red + green + blue) / 3

    def by_patch(x: Any) -> Any:
        pattern = "s (r y) (t x) n (a b) -> n (a r b t) s (y x)"
        return einops.rearrange(x, pattern, y=size, x=size, a=2)

    places = np.indices((side, side))[..., None, None] + shifts.reshape(-1, 2, 1, 1, 1, 1)
    inside = by_patch(((places >= 0) & (places < side)).all(axis=1).repeat(4, axis=-1))
    # The small constant keeps the gradients of the square roots below finite.
    errors = inside * by_patch(jax.vmap(errors_at)(shifts + reach)) + 1e-12
    costs = errors.sum(axis=-1) / inside.sum(axis=-1)
    best = costs.min(axis=-1, keepdims=True)
    probabilities = jax.nn.softmax(-costs / (SOFTNESS * best + NOISE))
    flow = probabilities @ shifts
    spread = probabilities @ np.square(shifts) - jnp.square(flow)
    no_shift = len(shifts) // 2
    residuals = jnp.einsum("nps,npsq->npq", probabilities, errors)
    patch_cues = [
        flow,
        jnp.log(spread + 0.1) / 2,
        8 * best**0.5,
        4 * costs[..., no_shift, None] ** 0.5,
    ]
    return jnp.dstack(patch_cues), 4 * jnp.sqrt(jnp.dstack([residuals, errors[:, :, no_shift]]))
