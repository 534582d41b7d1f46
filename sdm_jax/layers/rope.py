"""Rotary position embeddings over N patches, stored row by row in a grid (rows, columns).

A head of size d has P = d / 2 pairs, and pair i is its channels (i, i + P).
"""

import jax
import jax.numpy as jnp
import numpy as np

from sdm_jax.layers.matmul import stored

BASE = 100.0


def angles_2d(grid: tuple[int, int], pairs: int) -> np.ndarray:
    """Returns angles [N, P]. Half of the pairs rotate with the row, and half with the column."""
    row, column = np.indices(grid).reshape(2, -1)
    return np.hstack([_angles(row, pairs // 2), _angles(column, pairs - pairs // 2)])


def angles_3d(grid: tuple[int, int], pairs: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the angles of each position [N, P] and those of one time step [1, P].

    A patch's angles at time t are those of its position plus t times those of the time step. A
    quarter of the pairs rotate with time, and three eighths each with the row and the column.
    """
    row, column = np.indices(grid).reshape(2, -1)
    spatial = 3 * pairs // 8
    temporal = pairs - 2 * spatial
    place = [np.zeros((len(row), temporal)), _angles(row, spatial), _angles(column, spatial)]
    step = [_angles(np.ones(1), temporal), np.zeros((1, 2 * spatial))]
    return np.hstack(place), np.hstack(step)


def rotate(x: jax.Array, angles: np.ndarray) -> jax.Array:
    """Rotates the channel pairs of heads [..., N, H, d] by angles [N, P] or [1, P]."""
    cos, sin = (f(angles)[:, None].astype(np.float32) for f in (np.cos, np.sin))

    def joined(x: jax.Array) -> jax.Array:
        a, b = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)

    def swapped(x: jax.Array) -> jax.Array:
        halves = x.reshape(*x.shape[:-1], 2, x.shape[-1] // 2)
        turned = halves * cos[:, None] + jnp.flip(halves, -2) * np.stack([-sin, sin], axis=-2)
        return turned.astype(x.dtype).reshape(x.shape)

    # For a GPU, XLA fuses a swap but not a join. On a CPU, a swap takes ten times as long.
    return stored(jax.lax.platform_dependent(x, cpu=joined, default=swapped))


def _angles(positions: np.ndarray, pairs: int) -> np.ndarray:
    return np.outer(positions, BASE ** -np.linspace(0, 1, pairs, endpoint=False))
