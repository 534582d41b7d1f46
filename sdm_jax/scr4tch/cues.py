"""Matches blocks against the reference frame, as an input that helps a small model find motion.

The matching has no weights. No quadrant reads another, so the splits stay apart.

Axes: N views, H and W pixels, P patches.
"""

from typing import Any

import einops
import jax
import jax.numpy as jnp
import numpy as np

SOFTNESS = 0.5  # A shift counts 1/e as much once its cost is this fraction above the best.
NOISE = 1e-3  # Differences in cost below this are treated as noise.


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
