"""Renders a scene from `recipe.py` to colour, depth and the object's mask, to store or to stream.

Both give the same pixels for an index. A ray's direction has a z of 1 in its camera's axes, so the
distance along it is the depth.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdm_jax.labels import Label
from sdm_jax.scenes import solids, targets
from sdm_jax.scenes.solids import Array, Vector, advance, dot, packed, transform, unpacked
from sdm_jax.scenes.streaming import Streamed
from sdm_jax.scenes.synthetic import recipe
from sdm_jax.scenes.synthetic.recipe import DOME_RADIUS, FOCAL_LENGTH, Body, RayCastScene, Shape

SHADOW = 0.4  # the fraction of the light that the object takes from the ground

# These are offsets within a pixel. The first is its centre, which gives the depth and the mask. The
# other four form a rotated grid, which smooths the object's outline.
_SAMPLES = np.array([[0, 0], [1, 3], [3, -1], [-1, -3], [-3, 1]], np.float32) / 8

CELLS = (11.0, 9.5, 8.0, 7.0, 6.0, 5.0, 4.0)  # the side of each layer's cells, bottom layer first
SHAPE_RADIUS = (0.2, 0.4)  # the range of a shape's radius or half-side, in cells
BLUR = 0.1  # the width of a shape's soft edge, in world units


class Texture(NamedTuple):
    """An endless plane of overlapping discs and squares in L layers, computed where it is sampled.

    Each layer is a rotated grid with one shape per cell. A hash of the cell gives the shape's
    position, size, kind and colour, so nothing is stored and nothing repeats.
    """

    ground: Array  # [3], the colour under all layers
    grids: Array  # [L, 4]: the angle's cosine and sine divided by the cell's side, and a 2D shift
    keys: Array  # uint32 [L], the seeds of the layers' hashes


class _Object(NamedTuple):
    shape: Array
    to_own: Array  # [3, 3], from the world's axes to the unit shape's
    positions: Array  # [T, 3]
    colour: Array  # [3]
    light: Array  # [3], unit vector in the shape's axes


@dataclasses.dataclass(frozen=True)
class RenderedClip:
    """A ray-cast clip of T frames, with its true depth, object mask, cameras and object path."""

    frames: np.ndarray  # uint8 [T, H, W, 3]
    depth: np.ndarray  # float32 [T, H, W], z along the optical axis
    mask: np.ndarray  # bool [T, H, W], true where the pixel's centre is on the object
    camera_to_world: np.ndarray  # [T, 4, 4]; camera x right, y down, z forward; world z up
    intrinsics: np.ndarray  # [3, 3] in pixels; the top left pixel's centre is (0.5, 0.5)
    object_positions: np.ndarray  # [T, 3] in the world; NaN in a static scene, which has no object
    label: Label


def render_clip(split: str, index: int, frames: int, size: int, fps: float) -> RenderedClip:
    """Renders one ray-cast clip in memory. The result is a pure function of the arguments.

    Args:
        split: One of `SPLITS`.
        index: The clip's number within the split.
        frames: The number of frames.
        size: The height and width of a frame, in pixels.
        fps: The number of frames per second of the scene's time.
    """
    return render_scene(recipe.draw_scene(split, index, frames, fps), size)


def render_scene(scene: RayCastScene, size: int) -> RenderedClip:
    """Renders a scene at `size` by `size` pixels, together with its ground truth."""
    cameras, pattern, body = arrays_of(scene)
    pixels, depth = _background(cameras, pattern, size)
    mask, positions = np.zeros(depth.shape, bool), np.full((len(cameras), 3), np.nan)
    if scene.body:  # A static scene is spared the five rays of each pixel that look for the object.
        pixels, depth, mask = _add_object(pixels, depth, cameras, body)
        positions = scene.body.positions
    images = unpacked(np.asarray(pixels)), np.asarray(depth), np.asarray(mask)
    truth = scene.camera_to_world, recipe.intrinsics(size), positions
    return RenderedClip(*images, *truth, scene.label)


def arrays_of(scene: RayCastScene) -> tuple[np.ndarray, Texture, _Object]:
    """Returns the cameras [T, 4, 4], the texture and the object, of the same shapes for any scene.

    A static scene gets an object far below the ground, where it is unseen and casts no shadow.
    """
    buried = np.tile([0, 0, -5 * DOME_RADIUS], (len(scene.camera_to_world), 1))
    body = scene.body or Body(Shape.CUBE, 1.0, np.eye(3), np.zeros(3), buried)
    arrays = _Object(
        shape=np.array(body.shape, np.int32),
        to_own=(body.rotation.T / body.half_side).astype(np.float32),
        positions=body.positions.astype(np.float32),
        colour=body.colour.astype(np.float32),
        light=(scene.light @ body.rotation).astype(np.float32),
    )
    cameras = scene.camera_to_world.astype(np.float32)
    return cameras, _draw_texture(scene.texture_seed), arrays


@functools.partial(jax.jit, static_argnames="size")
def _background(cameras: jax.Array, pattern: Texture, size: int) -> tuple[jax.Array, jax.Array]:
    """Renders the ground and the dome, and returns packed colours and depth, both [T, H, W]."""
    origin, direction = _rays(cameras, size, 0.0, 0.0)
    squared_length, outward = dot(direction, direction), dot(origin, direction)
    slack = DOME_RADIUS**2 - dot(origin, origin)
    dome = (jnp.sqrt(outward**2 + squared_length * slack) - outward) / squared_length
    descent = jnp.maximum(-direction[2], 1e-6)
    ground = origin[2] / descent
    depth = jnp.minimum(ground, dome)
    x, y, z = advance(origin, direction, depth)

    # A stereographic map lays the dome around the ground: no seam, and discs stay round.
    scale = DOME_RADIUS / (DOME_RADIUS - z)
    width = scale * depth / (FOCAL_LENGTH * size)
    stretch = jnp.where(ground < dome, width / descent, 0)
    smear = (stretch * direction[0], stretch * direction[1])
    colour = _sample_texture(pattern, (scale * x, scale * y), width, smear)
    return packed(255 * c for c in colour), depth


@jax.jit
def _add_object(
    pixels: jax.Array, depth: jax.Array, cameras: jax.Array, body: _Object
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Draws the object and its shadow over the background, and returns colours, depth and mask."""
    solid, light = solids.solid_of(body.shape), tuple(body.light)
    shift_x, shift_y = _SAMPLES.T[..., None, None, None]
    origin, direction = _rays(cameras, depth.shape[-1], shift_x, shift_y)
    centre = body.positions.T[..., None, None]
    origin = transform(body.to_own, tuple(o - c for o, c in zip(origin, centre, strict=True)))
    direction = transform(body.to_own, direction)

    enter, leave = solids.intersect(solid, origin, direction)  # [samples, T, H, W]
    hit = (enter < leave) & (enter > 0) & (enter < depth)
    # Light wraps round the object, so that faces turned from the sun still differ.
    shade = 0.68 + 0.32 * solids.facing(solid, advance(origin, direction, enter), light)
    shade = jnp.where(hit, shade, 0)

    # The shadow deepens with the thickness that the light crosses, which softens its edge.
    behind = advance(origin, tuple(d[0] for d in direction), depth)
    shadow_enter, shadow_leave = solids.intersect(solid, behind, light)
    thickness = jnp.clip(shadow_leave - jnp.maximum(shadow_enter, 0), 0, 1)
    lit = 1 - SHADOW * thickness**2 * (3 - 2 * thickness)

    # XLA fuses a sum of slices with the operations around it, but would not fuse a reduction.
    background_weight = lit * sum(jnp.where(s > 0, 0.0, 1.0) for s in shade) / len(_SAMPLES)
    object_weight = sum(iter(shade)) / len(_SAMPLES)
    colour = (
        255 * (background_weight * _byte(pixels, i) + object_weight * c)
        for i, c in enumerate(body.colour)
    )
    mask = shade[0] > 0
    return packed(colour), jnp.where(mask, enter[0], depth), mask


def _rays(
    cameras: jax.Array, size: int, shift_x: np.ndarray | float, shift_y: np.ndarray | float
) -> tuple[Vector, Vector]:
    """Returns ray origins [T, 1, 1] and directions [..., T, H, W]. The shifts are in pixels."""
    centres = jnp.arange(size, dtype=jnp.float32) + 0.5 - size / 2
    focal = FOCAL_LENGTH * size
    x, y = (centres + shift_x) / focal, (centres[:, None] + shift_y) / focal
    poses = jnp.moveaxis(cameras, 0, -1)[..., None, None]
    return tuple(poses[:3, 3]), transform(poses[:3, :3], (x, y, jnp.float32(1)))


def _draw_texture(seed: int) -> Texture:
    rng = np.random.default_rng([seed, 1])  # This stream is separate from the scene's.
    angles = rng.uniform(0, 2 * np.pi, len(CELLS))
    shifts = rng.uniform(size=(2, len(CELLS)))
    grids = np.stack([np.cos(angles) / CELLS, np.sin(angles) / CELLS, *shifts], axis=-1)
    return Texture(
        ground=rng.uniform(0.35, 0.6, 3).astype(np.float32),
        grids=grids.astype(np.float32),
        keys=rng.integers(2**32, size=len(CELLS), dtype=np.uint32),
    )


def _sample_texture(texture: Texture, point: Vector, width: jax.Array, smear: Vector) -> Vector:
    """Returns the texture's RGB, from 0 to 1, filtered over each pixel's footprint.

    Args:
        texture: The parameters from `_draw_texture`.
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


@dataclasses.dataclass(frozen=True)
class StreamedSynthetic(Streamed):
    source = "synthetic"

    @property
    def digest(self) -> str:
        return f"streamed {recipe.VERSION}"

    def scene(self, split: str, index: int) -> recipe.RayCastScene:
        return recipe.draw_scene(split, index, self.length, self.fps)

    def draw(self, split: str, index: int, times: np.ndarray) -> Any:
        cameras, pattern, body = arrays_of(self.scene(split, index))
        return cameras[times], pattern, body._replace(positions=body.positions[times])

    def pixels(self, scene: Any, textures: jax.Array) -> jax.Array:
        cameras, pattern, body = scene
        return unpacked(_add_object(*_background(cameras, pattern, self.side), cameras, body)[0])

    def true_motion(self, row: int) -> np.ndarray | None:
        scene = self.scene(*self.locate(row))
        if scene.body is None:
            return None
        return targets.transitions(scene.camera_to_world, scene.body.positions)
