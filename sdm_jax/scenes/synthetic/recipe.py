"""Samples what a synthetic scene holds and how it moves, for any renderer. It needs only NumPy.

The world has z up and the ground at z = 0. Cameras have OpenCV axes: x right, y down, z forward.
"""

import colorsys
import dataclasses
import enum
import itertools
from collections.abc import Iterator

import numpy as np

from sdm_jax.labels import Label

VERSION = 1  # Raise it with any change that alters a clip, here or in the ray caster.

SPLITS = ("train", "validation", "probe", "test")
PROBE_SPLITS = ("probe", "test")
TRAINING_KINDS = (Label.STATIC_SCENE, Label.STATIC_SCENE, Label.STATIC_CAMERA, Label.UNLABELLED)

DOME_RADIUS = 20.0
FOCAL_LENGTH = 1.09  # in image widths
LOOK_AT = np.array([0.0, 0.0, 1.5])

CAMERA_DISTANCE = (8.0, 11.0)
CAMERA_ELEVATION = (0.3, 1.0)  # radians
CAMERA_SPEED = (0.3, 2.0)  # units per second
# The ranges above hold at one moment of a clip. The whole path keeps to these wider ones.
CAMERA_DISTANCE_LIMITS = (6.5, 14.0)
CAMERA_ELEVATION_LIMITS = (0.15, 1.2)

OBJECT_RADIUS = (0.9, 1.4)
OBJECT_SPEED = (0.4, 1.8)  # units per second
OBJECT_CLIMB = 0.5  # radians, up or down
OBJECT_SPREAD = 1.5  # along x and y, at one moment of the clip
OBJECT_CLEARANCE = (0.1, 1.8)  # above the ground, at that moment

# The moment at which the ranges hold is anywhere in a training clip. In a probe's clip it is at
# most this long before the end, so that the last frames, which the targets describe, are alike in
# clips of any length.
PROBED_SECONDS = 0.75

_DRAWS_PER_SPEED = 25
_SLOWDOWN = 0.85
_CORNERS = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))


class Shape(enum.IntEnum):
    """Each shape touches all six faces of the cube from -1 to 1."""

    SPHERE = 0
    CUBE = 1
    CYLINDER = 2  # along z
    OCTAHEDRON = 3  # corners on the axes


# At these half-sides, the shapes look about as large as a sphere of radius 1.
_HALF_SIDE = {Shape.SPHERE: 1.0, Shape.CUBE: 0.75, Shape.CYLINDER: 0.82, Shape.OCTAHEDRON: 1.3}


@dataclasses.dataclass(frozen=True)
class Body:
    """The foreground object. It does not spin."""

    shape: Shape
    half_side: float  # half the side of its bounding cube
    rotation: np.ndarray  # [3, 3], from its own axes to the world's
    colour: np.ndarray  # [3], RGB from 0 to 1
    positions: np.ndarray  # [T, 3], the path of its centre


@dataclasses.dataclass(frozen=True)
class RayCastScene:
    """Everything that a renderer needs to draw one clip of T frames."""

    label: Label
    camera_to_world: np.ndarray  # [T, 4, 4]
    body: Body | None  # A static scene has none.
    light: np.ndarray  # [3], unit vector towards the sun
    texture_seed: int  # It seeds the ground and the dome, and no two clips share one.


def label_of(split: str, index: int) -> Label:
    """Returns what moves in a clip: training cycles through the kinds, and in probes both move."""
    if split in PROBE_SPLITS:
        return Label.UNLABELLED
    return TRAINING_KINDS[index % len(TRAINING_KINDS)]


def intrinsics(size: int) -> np.ndarray:
    """Returns the camera matrix [3, 3] in pixels. The top left pixel's centre is (0.5, 0.5)."""
    focal, centre = FOCAL_LENGTH * size, size / 2
    return np.array([[focal, 0.0, centre], [0.0, focal, centre], [0.0, 0.0, 1.0]])


def draw_scene(split: str, index: int, frames: int, fps: float) -> RayCastScene:
    """Samples scene `index` of a split. The result is a pure function of the arguments."""
    seed = index * len(SPLITS) + SPLITS.index(split)
    rng = np.random.default_rng(seed)
    label = label_of(split, index)
    times = np.arange(frames) / fps
    span = min(times[-1], PROBED_SECONDS) if split in PROBE_SPLITS else times[-1]
    # With a fixed start, the position in a later frame would give the velocity away.
    times -= times[-1] - rng.uniform(0, span)
    light = _direction(rng.uniform(0, 2 * np.pi), rng.uniform(0.9, 1.4))
    camera_speed = 0.0 if label == Label.STATIC_CAMERA else rng.uniform(*CAMERA_SPEED)
    cameras = _draw_cameras(rng, times, camera_speed)
    body = None if label == Label.STATIC_SCENE else _draw_body(rng, times, cameras)
    return RayCastScene(label, cameras, body, light, texture_seed=seed)


def look_at(positions: np.ndarray) -> np.ndarray:
    """Returns camera-to-world poses [T, 4, 4] at `positions` [T, 3], level and facing LOOK_AT."""
    forward = unit(LOOK_AT - positions)
    right = unit(np.cross(forward, [0.0, 0.0, 1.0]))
    poses = np.tile(np.eye(4), (len(positions), 1, 1))
    poses[:, :3] = np.stack([right, np.cross(forward, right), forward, positions], axis=-1)
    return poses


def is_visible(body: Body, camera_to_world: np.ndarray) -> bool:
    """Returns whether the body stays in view of the cameras [T, 4, 4].

    In every frame, its bounding box must be in front of the camera, and at least half of the
    rectangle around the box's projection must be inside the image.
    """
    corners = body.positions[:, None] + body.half_side * _CORNERS @ body.rotation.T  # [T, 8, 3]
    in_camera = (corners - camera_to_world[:, None, :3, 3]) @ camera_to_world[:, :3, :3]
    if in_camera[..., 2].min() <= 0:
        return False
    image = FOCAL_LENGTH * in_camera[..., :2] / in_camera[..., 2:]
    low, high = image.min(axis=1), image.max(axis=1)
    inside = (high.clip(-0.5, 0.5) - low.clip(-0.5, 0.5)) / (high - low)
    return bool(inside.prod(axis=-1).min() >= 0.5)


def _draw_cameras(rng: np.random.Generator, times: np.ndarray, speed: float) -> np.ndarray:
    """Samples straight paths until one keeps to the limits, and returns its poses [T, 4, 4]."""
    speeds = _speeds_to_try(speed)
    while True:
        bearing = _direction(rng.uniform(0, 2 * np.pi), rng.uniform(*CAMERA_ELEVATION))
        place = rng.uniform(*CAMERA_DISTANCE) * bearing
        offsets = place + times[:, None] * next(speeds) * unit(rng.normal(size=3))
        distance = np.linalg.norm(offsets, axis=-1)
        elevation = np.arcsin(offsets[:, 2] / distance)
        if _within(distance, CAMERA_DISTANCE_LIMITS) & _within(elevation, CAMERA_ELEVATION_LIMITS):
            return look_at(LOOK_AT + offsets)


def _draw_body(rng: np.random.Generator, times: np.ndarray, cameras: np.ndarray) -> Body:
    """Samples an object, and a straight path above the ground, under the dome and in view."""
    shape = Shape(int(rng.integers(len(Shape))))
    half_side = _HALF_SIDE[shape] * rng.uniform(*OBJECT_RADIUS)
    rotation = _draw_rotation(rng)
    colour = np.array(colorsys.hsv_to_rgb(rng.uniform(), s=0.95, v=1))  # a vivid one, of any hue
    reach = half_side * _reach(shape, rotation[2])
    speeds = _speeds_to_try(rng.uniform(*OBJECT_SPEED))
    while True:
        x, y = rng.uniform(-OBJECT_SPREAD, OBJECT_SPREAD, size=2)
        place = np.array([x, y, reach + rng.uniform(*OBJECT_CLEARANCE)])
        heading = _direction(rng.uniform(0, 2 * np.pi), rng.uniform(-OBJECT_CLIMB, OBJECT_CLIMB))
        positions = place + times[:, None] * next(speeds) * heading
        body = Body(shape, half_side, rotation, colour, positions)
        under_dome = np.linalg.norm(positions, axis=-1).max() + 2 * half_side < DOME_RADIUS
        if positions[:, 2].min() >= reach and under_dome and is_visible(body, cameras):
            return body


def _speeds_to_try(speed: float) -> Iterator[float]:
    """Yields the speed for each attempt to sample a path.

    A rejected path keeps its speed, or long clips would hold mostly slow motion. The speed falls
    only when many paths fail, so that a clip of any duration finds one.
    """
    while True:
        yield from itertools.repeat(speed, _DRAWS_PER_SPEED)
        speed *= _SLOWDOWN


def _reach(shape: Shape, direction: np.ndarray) -> float:
    """Returns how far a shape extends along a unit vector [3] in its own axes."""
    x, y, z = np.abs(direction)
    return {
        Shape.SPHERE: 1.0,
        Shape.CUBE: x + y + z,
        Shape.CYLINDER: np.hypot(x, y) + z,
        Shape.OCTAHEDRON: max(x, y, z),
    }[shape]


def _draw_rotation(rng: np.random.Generator) -> np.ndarray:
    x = unit(rng.normal(size=3))
    y = unit(np.cross(x, rng.normal(size=3)))
    return np.stack([x, y, np.cross(x, y)], axis=-1)


def _direction(azimuth: float, elevation: float) -> np.ndarray:
    horizontal = np.cos(elevation)
    return np.array([horizontal * np.cos(azimuth), horizontal * np.sin(azimuth), np.sin(elevation)])


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def _within(values: np.ndarray, limits: tuple[float, float]) -> bool:
    return bool(limits[0] <= values.min() and values.max() <= limits[1])
