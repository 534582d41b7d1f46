"""Block matching against the reference frame: an input that helps a small model find motion.

It has no weights. No quadrant reads another, so the splits stay apart.
Axes: N views, H and W pixels, P patches.
"""

from typing import Any

import einops
import jax
import jax.numpy as jnp
import numpy as np

SOFTNESS = 0.5  # A shift counts 1/e as much once its cost is this share above the best.
NOISE = 1e-3  # in a cost


@jax.named_scope("flow_cues")
def flow_cues(frames: jax.Array, reference: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """From frames [N, H, W, 3] and the patches' size. Shifts reach half a patch.

    Returns:
        Each patch's flow, its spread, and the cost of the best shift and of none, [N, P, 6]; and
        each pixel's error under that flow and under none, [N, P, 2 size²].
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
    errors = inside * by_patch(jax.vmap(errors_at)(shifts + reach)) + 1e-12  # The roots need it.
    costs = errors.sum(axis=-1) / inside.sum(axis=-1)
    best = costs.min(axis=-1, keepdims=True)
    chances = jax.nn.softmax(-costs / (SOFTNESS * best + NOISE))
    flow = chances @ shifts
    spread = chances @ np.square(shifts) - jnp.square(flow)
    still, left = len(shifts) // 2, jnp.einsum("nps,npsq->npq", chances, errors)
    of_patch = [flow, jnp.log(spread + 0.1) / 2, 8 * best**0.5, 4 * costs[..., still, None] ** 0.5]
    return jnp.dstack(of_patch), 4 * jnp.sqrt(jnp.dstack([left, errors[:, :, still]]))
