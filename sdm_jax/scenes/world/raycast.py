"""Textures a layout, and renders it to colour, depth, and the mover that each pixel shows.

Textures have the statistics of natural images: they are generated dead leaves, or crops of
photographs. Each is stored with its mipmaps, largest first, as one uint32 of RGB for each texel.

Axes: T frames, H and W pixels, K surfaces (the room's six faces, then the solids). A ray's
direction has a z of 1 in its camera's axes, so the distance along it is the depth.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image, ImageDraw

from sdm_jax.scenes import solids
from sdm_jax.scenes.solids import Array, Vector, advance, dot, packed, transform, unpacked
from sdm_jax.scenes.world.layout import MAX_SOLIDS, Layout, Solid, log_uniform
from sdm_jax.video.images import read_image

TEXTURES = 6  # the number of textures in one scene
FACES = 6  # the room's faces: its low and then its high side along x, y and z
SKY = FACES - 1
_SURFACE_BITS = 5  # A hit is a float32 depth whose lowest bits hold the surface's index.

SIDE = 256  # the side of the largest mipmap, in texels
LEVELS = 8  # mipmaps, each half the side of the last
TEXELS = sum((SIDE >> level) ** 2 for level in range(LEVELS))  # in one texture
GENERATED = 512  # textures for each split; every surface tints, rotates and scales its own
LEAF_RADIUS = (2.5, 110.0)  # in texels


class Surfaces(NamedTuple):
    """The geometry of a layout, as the ray caster takes it."""

    to_own: Any  # [T, 3, 4, K]
    focal: Any  # [T, 2]
    half_sides: Any  # [3, K]
    shapes: Any  # [K]
    movers: Any  # [K]


class Materials(NamedTuple):
    """The texture of each of the K surfaces, and how it is scaled, shifted and coloured."""

    texture: Array  # int32 [K]
    density: Array  # [K], texels per unit of length
    shift: Array  # [2, K], in texels
    contrast: Array  # [K]
    colour: Array  # [3, K], from 0 to 255


def draw_materials(rng: np.random.Generator, layout: Layout) -> Materials:
    """Samples a material for every surface.

    Movers and static solids are sampled alike, so only their motion tells them apart.
    """
    count = FACES + MAX_SOLIDS
    reach = np.ones(count)
    reach[:4] = np.repeat(layout.room.half_sides[:2], 2).clip(1)  # Far walls have large patterns.
    reach[SKY] = layout.room.half_sides.max() if layout.outdoors else 1
    density = np.array([log_uniform(rng, 100, 500) for _ in range(count)]) / reach
    density *= layout.cameras.narrowness
    contrast = rng.choice([0.08, 0.35, 0.8, 1.2], count, p=[0.1, 0.15, 0.4, 0.35])
    colour = rng.uniform(55, 195, count) + rng.normal(0, rng.uniform(4, 30), (3, count))
    if layout.outdoors:
        contrast[SKY], colour[:, SKY] = rng.uniform(0, 0.15), rng.normal((190, 205, 230), 12)
    shift = rng.uniform(0, 2 * SIDE, (2, count))
    floats = (x.astype(np.float32) for x in (density, shift, contrast, colour))
    return Materials(rng.integers(TEXTURES, size=count, dtype=np.int32), *floats)


def render(
    layout: Layout, materials: Materials, atlas: Sequence[np.ndarray], size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Renders a layout, without the blur and noise that `sensor.py` adds.

    Args:
        layout: The scene's geometry and motion.
        materials: The result of `draw_materials`.
        atlas: The scene's `TEXTURES` textures, each with its mipmaps.
        size: The height and width of a frame, in pixels.

    Returns:
        The frames, uint8 [T, H, W, 3], the depth, float32 [T, H, W], and the mover at each pixel,
        uint8 [T, H, W], which counts from 1 and is 0 for none.
    """
    surfaces, texels = surfaces_of(layout), jnp.asarray(np.concatenate(atlas))
    depth, movers = depth_and_movers(layout, size)
    pixels = []
    for hits, to_own, focal in zip(depth, surfaces.to_own, surfaces.focal, strict=True):
        coordinates = _locate(hits, to_own, surfaces.half_sides, focal, materials)
        pixels.append(_shade(hits, coordinates, materials, texels))
    return unpacked(np.array(pixels)), depth, movers


def render_frame(view: Surfaces, materials: Materials, texels: jax.Array, size: int) -> jax.Array:
    """Renders one frame of `Surfaces` to uint8 [H, W, 3], by the same steps for every scene."""
    hits = _cast(view.to_own, view.shapes, len(view.shapes), view.focal, size)
    coordinates = _locate(hits, view.to_own, view.half_sides, view.focal, materials)
    return unpacked(_shade(hits, coordinates, materials, texels))


def depth_and_movers(layout: Layout, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the depth and movers that `render` would, without shading any frame."""
    surfaces, count = surfaces_of(layout), FACES + len(layout.solids)
    views = zip(surfaces.to_own, surfaces.focal, strict=True)
    hits = np.array([_jitted_cast(to_own, surfaces.shapes, count, f, size) for to_own, f in views])
    return hits, surfaces.movers[hits.view(np.int32) % 2**_SURFACE_BITS]


def surfaces_of(layout: Layout) -> Surfaces:
    """Stacks the room's faces and the solids along a last axis of K surfaces.

    They are padded with copies of the room, so that one compilation serves every scene.
    """
    room, *others = [
        (_camera_to_own(layout, solid), solid.half_sides, solid.shape, solid.mover)
        for solid in [layout.room, *layout.solids]
    ]
    rows = [room] * FACES + others + [room] * (MAX_SOLIDS - len(others))
    to_own, half_sides, shapes, movers = zip(*rows, strict=True)
    return Surfaces(
        to_own=np.stack(to_own, axis=-1).astype(np.float32),
        focal=layout.cameras.focal_lengths.astype(np.float32),
        half_sides=np.stack(half_sides, axis=-1).astype(np.float32),
        shapes=np.array(shapes, np.int32),
        movers=np.array(movers, np.uint8),
    )


def _camera_to_own(layout: Layout, solid: Solid) -> np.ndarray:
    """Returns the transforms [T, 3, 4] from each camera's axes to the solid's own.

    In its own axes, a solid fits the cube from -1 to 1.
    """
    poses = layout.cameras.camera_to_world[:, :3].copy()
    poses[:, :, 3] -= solid.positions
    return solid.rotations.swapaxes(1, 2) @ poses / solid.half_sides[:, None]


def _rays(focal: jax.Array, size: int) -> Vector:
    centres = (jnp.arange(size, dtype=jnp.float32) + 0.5) / size - 0.5
    return centres / focal[0], centres[:, None] / focal[1], jnp.float32(1)


def _cast(
    to_own: jax.Array, shapes: jax.Array, count: int, focal: jax.Array, size: int
) -> jax.Array:
    """Returns each ray's nearest hit [H, W]. Only `count` of the matrices [3, 4, K] are in use."""
    rays = _rays(focal, size)

    def tagged(depth: jax.Array, surface: jax.Array) -> jax.Array:
        bits = depth.view(jnp.int32) >> _SURFACE_BITS << _SURFACE_BITS
        return (bits | surface).view(jnp.float32)

    def add_solid(k: jax.Array, nearest: jax.Array) -> jax.Array:
        origin, direction = tuple(to_own[:, 3, k]), transform(to_own[:, :3, k], rays)
        enter, leave = solids.intersect(solids.solid_of(shapes[k]), origin, direction)
        hit = (enter < leave) & (enter > 0)
        return jnp.where(hit, jnp.minimum(nearest, tagged(enter, k)), nearest)

    walls = []
    for axis, rate in enumerate(transform(to_own[:, :3, 0], rays)):
        ahead = 1 - jnp.where(rate > 0, 1, -1) * to_own[axis, 3, 0]
        walls.append(tagged(ahead / jnp.maximum(jnp.abs(rate), 1e-9), 2 * axis + (rate > 0)))
    return jax.lax.fori_loop(FACES, count, add_solid, functools.reduce(jnp.minimum, walls))


_jitted_cast = jax.jit(_cast, static_argnames="size")


def _of_surface(table: Array, hits: jax.Array) -> jax.Array:
    """Looks up, in a table [K], the entry of the surface that each pixel [H, W] shows."""
    return jnp.asarray(table).at[hits.view(jnp.int32) % 2**_SURFACE_BITS].get(mode="clip")


@jax.jit
def _locate(
    hits: jax.Array,
    to_own: jax.Array,
    half_sides: jax.Array,
    focal: jax.Array,
    materials: Materials,
) -> Vector:
    """Returns each hit's two texture coordinates, mipmap level and brightness, all [H, W].

    A solid takes its texture from the nearest face of its bounding box.
    """
    scale = [_of_surface(side * materials.density, hits) for side in half_sides]
    origin = tuple(_of_surface(x, hits) for x in to_own[:, 3])
    rays = _rays(focal, len(hits))

    def per_pixel(row: jax.Array) -> Vector:
        return tuple(_of_surface(x, hits) for x in row)

    direction = tuple(dot(per_pixel(row), rays) for row in to_own[:, :3])
    point = advance(origin, direction, hits)
    x, y, z = map(jnp.abs, point)
    on_x, on_z = (x >= y) & (x >= z), (z > x) & (z > y)

    def in_face_axes(vector: Vector) -> Vector:
        """Returns a vector's two components along the face and its one out of it, in texels."""
        x, y, z = (a * b for a, b in zip(vector, scale, strict=True))
        normal = jnp.where(on_x, x, jnp.where(on_z, z, y))
        return jnp.where(on_x, y, x), jnp.where(on_z, y, z), normal

    (u, v, _), sight = in_face_axes(point), in_face_axes(direction)
    length = jnp.sqrt(dot(sight, sight))
    slant = jnp.sqrt(length / jnp.maximum(jnp.abs(sight[2]), 0.02 * length))
    footprint = hits * length * slant / (len(hits) * jnp.sqrt(focal.prod()))
    level = jnp.clip(jnp.log2(footprint), 0, LEVELS - 1.001)
    return u, v, level, jnp.where(on_z, 1.05, jnp.where(on_x, 0.8, 0.92))


@jax.jit
def _shade(
    hits: jax.Array, coordinates: Vector, materials: Materials, texels: jax.Array
) -> jax.Array:
    """Samples the textures with trilinear filtering, and returns packed RGB [H, W]."""
    u, v, level, brightness = coordinates
    u, v = (x + _of_surface(shift, hits) for x, shift in zip((u, v), materials.shift, strict=True))
    v += 0.3 * u  # This shear keeps the mirrored copies of a texture from lining up.
    first = _of_surface(materials.texture * TEXELS, hits)
    colour = [jnp.float32(-128)] * 3
    for mipmap, level_weight in _neighbours(level):
        side, shrink = SIDE >> mipmap, 1 / (1 << mipmap)
        start = first + 4 * (SIDE**2 - side * side) // 3
        for row, row_weight in _neighbours(v * shrink - 0.5):
            for column, column_weight in _neighbours(u * shrink - 0.5):
                index = start + _mirrored(row, side) * side + _mirrored(column, side)
                texel = texels.at[index].get(mode="clip")
                weight = level_weight * row_weight * column_weight
                colour = [c + weight * ((texel >> 8 * i) & 255) for i, c in enumerate(colour)]
    contrast = _of_surface(materials.contrast, hits)
    details = zip(materials.colour, colour, strict=True)
    return packed(brightness * (_of_surface(base, hits) + contrast * x) for base, x in details)


def _neighbours(x: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
    """Returns the integers on either side of `x`, each with its weight in linear interpolation."""
    low = jnp.floor(x)
    return [(low.astype(jnp.int32), 1 - (x - low)), (low.astype(jnp.int32) + 1, x - low)]


def _mirrored(index: jax.Array, side: jax.Array) -> jax.Array:
    """Wraps an index into a texture whose copies are mirrored in turn. `side` is a power of 2."""
    index &= 2 * side - 1
    return jnp.minimum(index, 2 * side - 1 - index)


@functools.lru_cache(GENERATED)
def dead_leaves(split: int, index: int) -> np.ndarray:
    """Generates a texture of opaque, overlapping shapes, whose radius r has the density 1 / r³.

    Args:
        split: The position of the split in `SPLITS`.
        index: The texture's number within the split.
    """
    rng = np.random.default_rng([split, index, 2])
    count = int(log_uniform(rng, 30, 1200))
    smallest = LEAF_RADIUS[0] * rng.uniform(1, 2) * np.sqrt(1200 / count) ** 0.7
    radii = rng.uniform(LEAF_RADIUS[1] ** -2, smallest**-2, count) ** -0.5
    base, tint = rng.uniform(80, 175), rng.uniform(3, 40)
    colours = base + rng.normal(0, 45, (count, 1)) + rng.normal(0, tint, (count, 3))
    # Manufactured things have parallel edges, along which a match between patches can slide.
    aligned = rng.uniform() < 0.4

    image = Image.new("RGB", (SIDE, SIDE), (int(base),) * 3)
    canvas = ImageDraw.Draw(image)
    for radius, colour in zip(radii, colours.clip(0, 255).astype(int), strict=True):
        corners = 4 if aligned else rng.choice([3, 4, 12])
        angles = 2 * np.pi * (np.arange(corners) + 0.5) / corners
        stretch = np.exp(rng.normal(0, 0.9 if aligned else 0.4))
        outline = radius * (stretch * np.cos(angles) + 1j * np.sin(angles) / stretch)
        outline *= 1 if aligned else np.exp(2j * np.pi * rng.uniform())
        outline += complex(*rng.uniform(0, SIDE, 2))
        canvas.polygon([(point.real, point.imag) for point in outline], tuple(colour))
    pixels = np.asarray(image, np.float32) + _noise(rng)[..., None]
    return _with_mipmaps(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)))


def photograph(photos: Sequence[Path], rng: np.random.Generator) -> np.ndarray:
    """Returns a texture made from a random square crop of a random photograph."""
    image = read_image(photos[int(rng.integers(len(photos)))])
    side = min(image.size) * rng.uniform(0.4, 1)
    left, top = (rng.uniform(0, length - side) for length in image.size)
    box = (left, top, left + side, top + side)
    return _with_mipmaps(image.resize((SIDE, SIDE), Image.Resampling.BICUBIC, box))


def _noise(rng: np.random.Generator) -> np.ndarray:
    """Returns shading and grain [SIDE, SIDE], as the sum of noise at six scales."""
    total = np.zeros((SIDE, SIDE), np.float32)
    for cells in (4, 8, 16, 32, 64, 128):
        layer = Image.fromarray(rng.normal(0, rng.uniform(0, 10), (cells, cells)).astype("f"))
        total += np.asarray(layer.resize((SIDE, SIDE), Image.Resampling.BICUBIC))
    return total


def _with_mipmaps(image: Image.Image) -> np.ndarray:
    levels = [image.reduce(2**level).convert("RGBA").tobytes() for level in range(LEVELS)]
    return np.frombuffer(b"".join(levels), "<u4")
