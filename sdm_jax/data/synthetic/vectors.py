"""Arithmetic on vectors that are held as three separate arrays.

On a CPU, XLA vectorises along the last axis, so that axis should hold pixels and not x, y and z.
"""

import jax
import numpy as np

Array = jax.Array | np.ndarray  # It is a NumPy array on its way into a jitted function.
Vector = tuple[jax.Array, ...]  # x, y and z, or red, green and blue; the shapes broadcast


def dot(a: Vector | jax.Array, b: Vector | jax.Array) -> jax.Array:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def transform(matrix: Array, vector: Vector | jax.Array) -> Vector:
    """Multiplies `matrix` [3, 3, ...] by `vector`."""
    return tuple(dot(row, vector) for row in matrix)


def advance(origin: Vector, direction: Vector, distance: jax.Array) -> Vector:
    """Returns the point `origin + distance * direction`."""
    return tuple(o + distance * d for o, d in zip(origin, direction, strict=True))
