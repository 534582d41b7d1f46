"""An endless plane of overlapping discs and squares, computed where it is sampled.

Each layer is a rotated grid with one shape per cell. A hash of the cell gives the shape's position,
size, kind and colour, so nothing is stored and nothing repeats.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdm_jax.scenes.solids import Array, Vector

CELLS = (11.0, 9.5, 8.0, 7.0, 6.0, 5.0, 4.0)  # the side of each layer's cells, bottom layer first
SHAPE_RADIUS = (0.2, 0.4)  # the range of a shape's radius or half-side, in cells
BLUR = 0.1  # the width of a shape's soft edge, in world units


class Texture(NamedTuple):
    """The random parameters of a texture with L layers."""

    ground: Array  # [3], the colour under all layers
    grids: Array  # [L, 4]: the angle's cosine and sine divided by the cell's side, and a 2D shift
    keys: Array  # uint32 [L], the seeds of the layers' hashes


def draw_texture(seed: int) -> Texture:
    rng = np.random.default_rng([seed, 1])  # This stream is separate from the scene's.
    angles = rng.uniform(0, 2 * np.pi, len(CELLS))
    shifts = rng.uniform(size=(2, len(CELLS)))
    grids = np.stack([np.cos(angles) / CELLS, np.sin(angles) / CELLS, *shifts], axis=-1)
    return Texture(
        ground=rng.uniform(0.35, 0.6, 3).astype(np.float32),
        grids=grids.astype(np.float32),
        keys=rng.integers(2**32, size=len(CELLS), dtype=np.uint32),
    )


def sample(texture: Texture, point: Vector, width: jax.Array, smear: Vector) -> Vector:
    """Returns the texture's RGB, from 0 to 1, filtered over each pixel's footprint.

    Args:
        texture: The parameters from `draw_texture`.
        point: The centre (x, y) of each footprint on the plane.
        width: The width of each footprint.
        smear: The vector (x, y) along which a footprint is stretched where the view is oblique.
    """
    x, y = point

    def paint(colour: Vector, grid: Array, key: Array, cell: float) -> Vector:
        cos, sin, shift_u, shift_v = grid
        u, v = cos * x + sin * y + shift_u, cos * y - sin * x + shift_v
        column, row = jnp.floor(u), jnp.floor(v)
        cell_hash = _hash(key + _as_uint32(column) * np.uint32(0x9E3779B1) + _as_uint32(row))
        radius = SHAPE_RADIUS[0] + (SHAPE_RADIUS[1] - SHAPE_RADIUS[0]) * _byte(cell_hash, 0)
        offset_range = 0.9 - 2 * radius  # This leaves a margin in the cell for the soft edge.
        u = u - column - 0.5 - offset_range * (_byte(cell_hash, 1) - 0.5)
        v = v - row - 0.5 - offset_range * (_byte(cell_hash, 2) - 0.5)

        # A square is a disc whose distance ignores the smaller coordinate.
        square, wide = _byte(cell_hash, 3) > 0.5, jnp.abs(u) > jnp.abs(v)
        u, v = jnp.where(square & ~wide, 0, u), jnp.where(square & wide, 0, v)
        distance = jnp.sqrt(u * u + v * v)
        across = u * (cos * smear[0] + sin * smear[1]) + v * (cos * smear[1] - sin * smear[0])
        edge = jnp.maximum(distance * ((width + BLUR) / cell), jnp.abs(across)) + 1e-9
        cover = jnp.clip(0.5 + (radius - distance) * (distance + 1e-6) / edge, 0, 1)

        colour_hash = _hash(cell_hash + np.uint32(1))
        # The colours are muted, so that the vivid object stands out.
        fill = (0.08 + 0.5 * _byte(colour_hash, 3) + 0.32 * _byte(colour_hash, i) for i in range(3))
        return tuple(c + cover * (f - c) for c, f in zip(colour, fill, strict=True))

    colour: Vector = tuple(jnp.broadcast_to(c, x.shape) for c in texture.ground)
    for layer in zip(texture.grids, texture.keys, CELLS, strict=True):
        colour = paint(colour, *layer)
    return colour


def _as_uint32(whole: jax.Array) -> jax.Array:
    return whole.astype(jnp.int32).astype(jnp.uint32)


def _hash(bits: jax.Array) -> jax.Array:
    """Applies MurmurHash3's finaliser, in which every input bit affects every output bit."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def _byte(bits: jax.Array, place: int) -> jax.Array:
    """Returns byte number `place` of `bits`, scaled to run from 0 to 1."""
    return ((bits >> (8 * place)) & 255).astype(jnp.float32) * (1 / 255)
