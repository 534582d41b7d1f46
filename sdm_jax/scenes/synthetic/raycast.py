"""Renders a scene from `recipe.py` to colour, depth and the object's mask.

A ray's direction has a z of 1 in its camera's axes, so the distance along it is the depth.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdm_jax.scenes import solids
from sdm_jax.scenes.solids import Array, Vector, advance, dot, transform
from sdm_jax.scenes.synthetic import texture
from sdm_jax.scenes.synthetic.recipe import DOME_RADIUS, FOCAL_LENGTH, Body, RayCastScene, Shape

SHADOW = 0.4  # the fraction of the light that the object takes from the ground

# These are offsets within a pixel. The first is its centre, which gives the depth and the mask. The
# other four form a rotated grid, which smooths the object's outline.
_SAMPLES = np.array([[0, 0], [1, 3], [3, -1], [-1, -3], [-3, 1]], np.float32) / 8


class _Object(NamedTuple):
    shape: Array
    to_own: Array  # [3, 3], from the world's axes to the unit shape's
    positions: Array  # [T, 3]
    colour: Array  # [3]
    light: Array  # [3], unit vector in the shape's axes


def render_scene(scene: RayCastScene, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Renders a scene at `size` by `size` pixels.

    Returns:
        Frames uint8 [T, H, W, 3], depth float32 [T, H, W] and the object's mask bool [T, H, W].
    """
    cameras, pattern, body = arrays_of(scene)
    if scene.body:
        pixels, depth, mask = render_arrays(cameras, pattern, body, size)
    else:
        pixels, depth = _background(cameras, pattern, size)
        mask = jnp.zeros(depth.shape, bool)
    frames = np.asarray(pixels, "<u4")[..., None].view(np.uint8)[..., :3]
    return np.ascontiguousarray(frames), np.asarray(depth), np.asarray(mask)


def arrays_of(scene: RayCastScene) -> tuple[np.ndarray, texture.Texture, _Object]:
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
    return cameras, texture.draw_texture(scene.texture_seed), arrays


def render_arrays(
    cameras: Array, pattern: texture.Texture, body: _Object, size: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Renders the result of `arrays_of` to packed colours, depth and the mask, all [T, H, W]."""
    return _add_object(*_background(cameras, pattern, size), cameras, body)


@functools.partial(jax.jit, static_argnames="size")
def _background(
    cameras: jax.Array, pattern: texture.Texture, size: int
) -> tuple[jax.Array, jax.Array]:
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
    return _pack(texture.sample(pattern, (scale * x, scale * y), width, smear)), depth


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
    colour = tuple(
        background_weight * b + object_weight * c
        for b, c in zip(_unpack(pixels), body.colour, strict=True)
    )
    mask = shade[0] > 0
    return _pack(colour), jnp.where(mask, enter[0], depth), mask


def _rays(
    cameras: jax.Array, size: int, shift_x: np.ndarray | float, shift_y: np.ndarray | float
) -> tuple[Vector, Vector]:
    """Returns ray origins [T, 1, 1] and directions [..., T, H, W]. The shifts are in pixels."""
    centres = jnp.arange(size, dtype=jnp.float32) + 0.5 - size / 2
    focal = FOCAL_LENGTH * size
    x, y = (centres + shift_x) / focal, (centres[:, None] + shift_y) / focal
    poses = jnp.moveaxis(cameras, 0, -1)[..., None, None]
    return tuple(poses[:3, 3]), transform(poses[:3, :3], (x, y, jnp.float32(1)))


def _pack(colour: Vector) -> jax.Array:
    """Packs RGB into one uint32 per pixel.

    With three separate outputs, XLA would repeat the work that they share for each.
    """
    red, green, blue = (jnp.clip(255 * c + 0.5, 0, 255).astype(jnp.uint32) for c in colour)
    return red | (green << 8) | (blue << 16)


def _unpack(pixels: jax.Array) -> Vector:
    return tuple(((pixels >> shift) & 255).astype(jnp.float32) / 255 for shift in (0, 8, 16))
