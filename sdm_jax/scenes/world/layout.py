"""Samples what a natural scene holds: a room, street or field, with solids of which some move.

A mover is a moving object, made of one to three solids. Lengths and coordinate axes are those of
`cameras.py`.

Axes: T frames, K solids.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from sdm_jax.labels import Label
from sdm_jax.scenes.synthetic.recipe import SPLITS, Shape
from sdm_jax.scenes.world.cameras import (
    Cameras,
    Move,
    draw_cameras,
    draw_move,
    follow_points,
    log_uniform,
    unit,
)

VERSION = 1  # Raise it with any change that alters a clip, anywhere in this package.

MAX_SOLIDS = 24
MAX_MOVERS = 3
MOVER_SIZE = (0.06, 0.42)  # its radius divided by its distance, at a focal length of one frame
MOVER_SPEED = (0.008, 0.14)  # its translation per frame divided by its distance
# The camera follows the main mover in this fraction of the clips in which both move.
FOLLOWED_FRACTION = 0.35
# This fraction of the static scenes has a subject that is placed like a mover, but stays still.
STATIC_SUBJECT_FRACTION = 0.3
# Every camera is more than this many half-sides from a solid's centre, along at least one axis.
CLEARANCE = 1.25


class Solid(NamedTuple):
    """A shape that is stretched along its own axes, with its pose in each frame."""

    shape: Shape
    half_sides: np.ndarray  # [3]
    rotations: np.ndarray  # [T, 3, 3], from its own axes to the world's
    positions: np.ndarray  # [T, 3]
    mover: int = 0  # the mover that it is part of, from 1; 0 if it is static


@dataclasses.dataclass(frozen=True)
class Layout:
    """The geometry and motion of one scene, without its textures."""

    label: Label
    cameras: Cameras
    room: Solid  # a box, seen from inside
    outdoors: bool  # Outdoors, the room's ceiling is the sky.
    solids: list[Solid]
    movers: np.ndarray  # [T, MAX_MOVERS, 3], their centres; NaN for those that the scene lacks


def generator(split: str, index: int) -> np.random.Generator:
    """Returns the random generator from which scene `index` of a split is sampled."""
    return np.random.default_rng([SPLITS.index(split), index, 1])


def draw_layout(rng: np.random.Generator, label: Label, frames: int) -> Layout:
    """Samples the cameras, movers, room and static solids of a clip. `label` says what moves."""
    move = Move.STILL if label == Label.STATIC_CAMERA else draw_move(rng)
    cameras = draw_cameras(rng, move, frames)
    count = 0 if label == Label.STATIC_SCENE else rng.choice([1, 2, 3], p=[0.65, 0.2, 0.15])
    movers, solids = np.full((frames, MAX_MOVERS, 3), np.nan), []
    size = log_uniform(rng, *MOVER_SIZE)
    for mover in range(count):
        scale = rng.uniform(0.3, 0.7) if mover else 1  # The first mover is the main one.
        parts = _draw_mover(rng, cameras, mover + 1, size * scale)
        movers[:, mover] = parts[0].positions
        solids += parts
    if rng.uniform() < (STATIC_SUBJECT_FRACTION if count == 0 else STATIC_SUBJECT_FRACTION / 2):
        solids += _draw_static_subject(rng, cameras, size if count == 0 else size / 2)
    if label == Label.UNLABELLED and rng.uniform() < FOLLOWED_FRACTION:
        lag = rng.uniform(0.6, 1.1) * (movers[:, 0] - movers[frames // 2, 0])
        shake = rng.normal(0, rng.choice([0.002, 0.02]), lag.shape)
        cameras = follow_points(cameras, movers[frames // 2, 0] + lag + shake / cameras.narrowness)

    outdoors = move == Move.DRIVE or rng.uniform() < 0.4
    places = np.concatenate([cameras.camera_to_world[:, :3, 3], *(x.positions for x in solids)])
    room = _draw_room(rng, places, frames, outdoors, street=move == Move.DRIVE)
    for _ in range(rng.integers(MAX_SOLIDS - len(solids) + 1)):
        solid = _draw_static(rng, cameras, room, outdoors)
        if _is_clear(solid, cameras):
            solids.append(solid)
    return Layout(label, cameras, room, outdoors, solids, movers)


def _draw_room(
    rng: np.random.Generator, places: np.ndarray, frames: int, outdoors: bool, street: bool
) -> Solid:
    """Samples a box that holds the points `places` [M, 3] with room to spare."""
    heading = rng.normal(0, 0.1) if street else rng.uniform(0, 2 * np.pi)
    rotation = Rotation.from_rotvec([0, 0, heading]).as_matrix()
    margin_range = (1, 12) if outdoors else (0.5, 2.2)
    margins = np.array([log_uniform(rng, *margin_range) for _ in range(6)])
    below, above = margins.reshape(2, 3)
    below[2] = log_uniform(rng, 0.08, 0.2) if street else log_uniform(rng, 0.15, 0.9)
    if street:
        below[0], above[0] = (log_uniform(rng, 0.3, 3) for _ in range(2))
        above[1] += 3
    low, high = (places @ rotation).min(axis=0) - below, (places @ rotation).max(axis=0) + above
    return _at_rest(Shape.CUBE, (high - low) / 2, rotation, rotation @ (high + low) / 2, frames)


def _draw_static(rng: np.random.Generator, cameras: Cameras, room: Solid, outdoors: bool) -> Solid:
    distance = log_uniform(rng, 0.55, 4 if outdoors else 2)
    centre = _in_view(cameras, rng.uniform(-0.7, 0.7, 2), distance)
    half_sides = distance * log_uniform(rng, 0.03, 0.22) * np.exp(rng.normal(0, 0.4, 3))
    half_sides /= cameras.narrowness
    upright = rng.uniform() < 0.7
    if upright and rng.uniform() < 0.7:  # It stands on the floor.
        centre[2] = room.positions[0, 2] - room.half_sides[2] + half_sides[2]
    frames = len(cameras.camera_to_world)
    return _at_rest(_draw_shape(rng), half_sides, _draw_rotation(rng, upright), centre, frames)


def _draw_mover(rng: np.random.Generator, cameras: Cameras, mover: int, size: float) -> list[Solid]:
    """Samples a body and up to two limbs that swing about it, again if any meets a camera."""
    frames = len(cameras.camera_to_world)
    times = np.arange(frames)[:, None] - frames // 2
    while True:
        distance = rng.uniform(0.45, 1.0)
        centre = _in_view(cameras, rng.normal(0, 0.15 if mover == 1 else 0.3, 2), distance)
        speed = max(log_uniform(rng, *MOVER_SPEED), log_uniform(rng, *MOVER_SPEED))
        velocity = unit(rng.normal(0, (1, 0.7, 0.6))) + rng.normal(0, 0.25, (frames, 3))
        path = np.cumsum(velocity, axis=0) * speed * distance / cameras.narrowness
        path += centre - path[frames // 2]
        radius = size * distance / np.sqrt(cameras.focal_lengths[frames // 2].prod())
        parts = []
        for part in range(rng.integers(1, 4)):
            spin = Rotation.from_rotvec(times * rng.normal(0, rng.choice([0, 0.03, 0.1]), 3))
            rotations = spin.as_matrix() @ _draw_rotation(rng, upright=rng.uniform() < 0.5)
            swing = unit(rng.normal(size=3)) + rng.normal(0, 0.1, (frames, 3))
            half_sides = radius * np.exp(rng.normal(0, 0.3, 3)) * (0.5 if part else 1)
            positions = path + radius * swing if part else path
            parts.append(Solid(_draw_shape(rng), half_sides, rotations, positions, mover))
        if all(_is_clear(part, cameras) for part in parts):
            return parts
        size *= 0.95


def _draw_static_subject(rng: np.random.Generator, cameras: Cameras, size: float) -> list[Solid]:
    """Samples a mover and freezes it at its pose in the middle frame."""
    frames = len(cameras.camera_to_world)
    middle = frames // 2
    parts = [
        _at_rest(
            part.shape, part.half_sides, part.rotations[middle], part.positions[middle], frames
        )
        for part in _draw_mover(rng, cameras, 1, size)
    ]
    return [part for part in parts if _is_clear(part, cameras)]


def _in_view(cameras: Cameras, place: np.ndarray, depth: float) -> np.ndarray:
    """Returns the point [3] that the middle camera sees at `place` [2] and at `depth`.

    `place` is measured from the image's centre, in the frame's widths and heights.
    """
    middle = len(cameras.camera_to_world) // 2
    ray = np.append(place / cameras.focal_lengths[middle], 1)
    return cameras.camera_to_world[middle, :3, :3] @ ray * depth


def _is_clear(solid: Solid, cameras: Cameras) -> bool:
    """Returns whether the camera keeps its clearance from the solid in every frame."""
    offsets = cameras.camera_to_world[:, :3, 3] - solid.positions
    own = np.abs(np.einsum("ti,tij->tj", offsets, solid.rotations))
    return bool((own > CLEARANCE * solid.half_sides + 0.1).any(axis=1).all())


def _at_rest(
    shape: Shape, half_sides: np.ndarray, rotation: np.ndarray, centre: np.ndarray, frames: int
) -> Solid:
    return Solid(shape, half_sides, np.tile(rotation, (frames, 1, 1)), np.tile(centre, (frames, 1)))


def _draw_shape(rng: np.random.Generator) -> Shape:
    return Shape(rng.choice(len(Shape), p=[0.3, 0.4, 0.2, 0.1]))


def _draw_rotation(rng: np.random.Generator, upright: bool) -> np.ndarray:
    about_z = Rotation.from_rotvec([0, 0, rng.uniform(0, 2 * np.pi)])
    return (about_z if upright else Rotation.from_quat(rng.normal(size=4))).as_matrix()
