"""Holds what both ray casters need: where a ray meets a shape in its own axes, and packed pixels.

Each shape is the intersection of one quadric and four slabs, so one compiled program draws all.

A vector is held as three separate arrays. On a CPU, XLA vectorises along the last axis, so that
axis should hold pixels and not x, y and z.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdm_jax.scenes.synthetic.recipe import Shape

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


class Solid(NamedTuple):
    """A solid is the set of points p with sum(quadric * p²) <= 1 and |slabs @ p| <= 1."""

    quadric: jax.Array  # [3]
    slabs: jax.Array  # [4, 3]


_LOOSE = (0.1, 0.1, 0.1)  # As a quadric or a slab, it holds the whole cube and so cuts nothing.
_X, _Y, _Z = np.eye(3)
_SOLIDS = {
    Shape.SPHERE: [(1, 1, 1), _LOOSE, _LOOSE, _LOOSE, _LOOSE],
    Shape.CUBE: [_LOOSE, _X, _Y, _Z, _LOOSE],
    Shape.CYLINDER: [(1, 1, 0), _Z, _LOOSE, _LOOSE, _LOOSE],
    Shape.OCTAHEDRON: [_LOOSE, (1, 1, 1), (1, 1, -1), (1, -1, 1), (1, -1, -1)],
}
_TABLE = np.array([_SOLIDS[shape] for shape in Shape], np.float32)
_TINY = 1e-12


def solid_of(shape: Array) -> Solid:
    """Returns the quadric and slabs of a `Shape`, which is given as an integer array."""
    rows = jnp.asarray(_TABLE)[shape]
    return Solid(rows[0], rows[1:])


def intersect(solid: Solid, origin: Vector, direction: Vector) -> tuple[jax.Array, jax.Array]:
    """Returns the multiples of `direction` at which a ray enters and leaves the solid.

    A ray that misses has leave <= enter.
    """
    weighted = tuple(w * d for w, d in zip(solid.quadric, direction, strict=True))
    inverse = 1 / (dot(weighted, direction) + _TINY)
    middle = -dot(weighted, origin) * inverse
    nearest = advance(origin, direction, middle)
    slack = 1 - dot(solid.quadric, tuple(p * p for p in nearest))
    half = jnp.sqrt(jnp.maximum(slack, 0) * inverse)
    enter, leave = middle - half, middle + half
    for slab in solid.slabs:
        rate = dot(slab, direction)
        inverse = 1 / jnp.where(jnp.abs(rate) < _TINY, _TINY, rate)
        middle, half = -dot(slab, origin) * inverse, jnp.abs(inverse)
        enter, leave = jnp.maximum(enter, middle - half), jnp.minimum(leave, middle + half)
    return enter, leave


def facing(solid: Solid, point: Vector, towards: Vector) -> jax.Array:
    """Returns the cosine between the surface's normal at `point` and the unit vector `towards`."""
    normal = tuple(w * p for w, p in zip(solid.quadric, point, strict=True))
    tightest = dot(normal, point)
    cosine = dot(normal, towards) * jax.lax.rsqrt(dot(normal, normal) + _TINY)
    for slab in solid.slabs:
        level = dot(slab, point)
        slab_cosine = dot(slab, towards) * jax.lax.rsqrt(dot(slab, slab))
        cosine = jnp.where(
            level * level > tightest, jnp.where(level > 0, slab_cosine, -slab_cosine), cosine
        )
        tightest = jnp.maximum(tightest, level * level)
    return cosine


def packed(colour: Iterable[jax.Array]) -> jax.Array:
    """Rounds red, green and blue from 0 to 255 into one uint32 per pixel.

    With three separate outputs, XLA would repeat the work that they share for each.
    """
    red, green, blue = (jnp.clip(c + 0.5, 0, 255).astype(jnp.uint32) for c in colour)
    return red | (green << 8) | (blue << 16)


def unpacked(pixels: Any) -> Any:
    """Turns the ray casters' uint32 pixels [...] into RGB, uint8 [..., 3], in NumPy or JAX."""
    return (pixels[..., None] >> np.array([0, 8, 16], np.uint32)).astype(np.uint8)
