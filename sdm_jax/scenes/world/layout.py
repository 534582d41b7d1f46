"""Samples a natural scene: a room, street or field, its solids, and how they and the camera move.

A mover is a moving object, made of one to three solids. Cameras have OpenCV axes (x right, y down,
z forward), and the world has z up. The unit of length is the distance to what is being filmed.
Speeds are per frame, so a clip is the same at any rate.

Axes: T frames, K solids.
"""

import dataclasses
import enum
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from sdm_jax.labels import Label
from sdm_jax.scenes.synthetic.recipe import SPLITS, Shape, unit

# The speeds of rotation, translation and zoom are drawn log-uniformly from these three ranges.
TURN = (0.15, 16.0)  # rotation, in degrees
STEP = (0.004, 0.2)  # translation
ZOOM = (0.004, 0.15)  # the logarithm of the focal length's growth
# The focal length is in units of the frame's longer side. It is usually log-normal, and for a fifth
# of the clips it is log-uniform over a wide range.
FOCAL_LENGTH = (0.85, 0.17)  # the median, and the standard deviation of the logarithm
WIDE_FOCAL_RANGE = (0.45, 4.0)  # the wide range
# This maps each aspect ratio (width over height) to its probability.
ASPECTS = {16 / 9: 0.4, 4 / 3: 0.3, 9 / 16: 0.12, 1.0: 0.06, 3 / 4: 0.04, 2.4: 0.05, 3.2: 0.03}

_LEVEL = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])  # a camera that looks along the world's y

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


class Move(enum.Enum):
    """A kind of camera motion, with its weight among the clips whose camera is not fixed."""

    FREE = ("free", 40)  # a rotation and a translation, drawn independently
    TURN = ("turn", 12)  # a pan, tilt or roll on a tripod
    STEP = ("step", 10)  # a translation alone
    ZOOM = ("zoom", 5)
    DRIVE = ("drive", 11)
    ORBIT = ("orbit", 12)
    SHAKE = ("shake", 8)
    STILL = ("still", 2)


class Cameras(NamedTuple):
    """The camera's pose and lens in each of a clip's T frames."""

    camera_to_world: np.ndarray  # [T, 4, 4]; the middle frame's camera is at the origin
    focal_lengths: np.ndarray  # [T, 2], in the frame's widths and in its heights

    @property
    def narrowness(self) -> float:
        """The factor by which a long lens's subjects are made smaller and slower.

        It is 1 for an ordinary lens.
        """
        return max(1.0, self.focal_lengths[len(self.focal_lengths) // 2].min())


def draw_move(rng: np.random.Generator) -> Move:
    weights = np.array([move.value[1] for move in Move])
    return list(Move)[rng.choice(len(Move), p=weights / weights.sum())]


def draw_cameras(rng: np.random.Generator, move: Move, frames: int) -> Cameras:
    """Samples a lens, an aspect ratio and a path of `frames` poses for one kind of motion."""
    focal = FOCAL_LENGTH[0] * np.exp(rng.normal(0, FOCAL_LENGTH[1]))
    if move == Move.DRIVE:  # Cameras on vehicles have wide lenses.
        focal *= 0.8
    elif rng.uniform() < 0.2:
        focal = log_uniform(rng, *WIDE_FOCAL_RANGE)
    rotations, translations, zooms = _draw_motion(rng, move, frames - 1)
    # A long lens magnifies motion along and about x and y, so those are slowed to match.
    slowdown = [max(1, focal), max(1, focal), 1]
    rotations, translations = rotations / slowdown, translations / slowdown
    poses = np.tile(np.eye(4), (frames, 1, 1))
    poses[1:, :3, :3] = Rotation.from_rotvec(rotations, degrees=True).as_matrix()
    poses[1:, :3, 3] = translations
    for t in range(1, frames):
        poses[t] = poses[t - 1] @ poses[t]

    pitch, roll = rng.normal(-12, 16), rng.normal(0, rng.choice([1, 12], p=[0.7, 0.3]))
    angles = rng.normal(0, 1, 2) if move == Move.DRIVE else (np.clip(pitch, -60, 25), roll)
    middle = np.eye(4)
    middle[:3, :3] = _LEVEL @ Rotation.from_euler("XZ", angles, degrees=True).as_matrix()
    poses = middle @ np.linalg.inv(poses[frames // 2]) @ poses

    aspect = rng.choice(list(ASPECTS), p=list(ASPECTS.values()))
    growth = np.concatenate([[0], np.cumsum(zooms)])
    zoomed = focal * np.exp(growth - growth[frames // 2])
    return Cameras(poses, zoomed[:, None] * [max(1, 1 / aspect), max(1, aspect)])


def follow_points(cameras: Cameras, points: np.ndarray) -> Cameras:
    """Rotates the cameras so that they follow a moving point [T, 3].

    Each camera then sees its point in the direction in which the middle camera sees its own.
    """
    poses = cameras.camera_to_world.copy()
    sights, middle = unit(points - poses[:, :3, 3]), len(poses) // 2
    for pose, sight in zip(poses, sights, strict=True):
        rotation, _ = Rotation.align_vectors([sight], [sights[middle]])
        pose[:3, :3] = rotation.as_matrix() @ cameras.camera_to_world[middle, :3, :3]
    return cameras._replace(camera_to_world=poses)


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _draw_motion(
    rng: np.random.Generator, move: Move, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Samples the motion of S = `count` transitions, each in the earlier camera's axes.

    Returns:
        Rotation vectors in degrees [S, 3], translations [S, 3] and zooms [S].
    """

    def velocities(speed: float, spread: tuple[float, ...], jitter: float) -> np.ndarray:
        """Samples velocities [S, 3], which are steady at `jitter` 0 and independent at 1."""
        along_an_axis = jitter < 0.5 and rng.uniform() < 0.5
        steady = np.eye(3)[rng.choice(3, p=np.divide(spread, sum(spread)))] * rng.choice([-1, 1])
        steady = steady if along_an_axis else unit(rng.normal(0, spread))
        return speed * ((1 - jitter) * steady + jitter * rng.normal(0, spread, (count, 3)) * 0.6)

    jitter = 1.0 if move == Move.SHAKE else rng.choice([0.0, 0.2, 0.5, 0.9], p=[0.1, 0.3, 0.3, 0.3])
    # Each speed is the larger of two draws, as visible motion is more common than barely visible.
    angular_speed = max(log_uniform(rng, *TURN), log_uniform(rng, *TURN))
    linear_speed = max(log_uniform(rng, *STEP), log_uniform(rng, *STEP))
    rotations = velocities(angular_speed, (0.8, 1.0, 0.7), jitter)
    translations = velocities(linear_speed, (1.0, 0.7, 0.9), jitter)
    zooms = np.zeros(count)
    match move:
        case Move.STILL:
            rotations, translations = 0 * rotations, 0 * translations
        case Move.TURN:
            translations = 0 * translations
        case Move.STEP:
            rotations = 0 * rotations
        case Move.SHAKE:
            rotations, translations = rotations / 3, translations / 8
        case Move.ZOOM:
            zooms += rng.choice([-1, 1]) * log_uniform(rng, *ZOOM)
            rotations, translations = rotations * rng.choice([0, 0.3]), 0 * translations
        case Move.DRIVE:
            rotations = rng.normal(0, 0.2, (count, 3))
            rotations[:, 1] += rng.normal(0, rng.choice([0.3, 4])) * rng.uniform(0.7, 1.3, count)
            translations = np.column_stack(
                [np.radians(rotations[:, 1]), rotations[:, 0] / 20, np.ones(count)]
            )
            translations *= log_uniform(rng, 0.02, 0.25) * rng.choice([1, -1], p=[0.85, 0.15])
        case Move.ORBIT:  # The camera rotates back by as much as it moves sideways.
            back = np.column_stack([translations[:, 1], -translations[:, 0], np.zeros(count)])
            wobble = rotations * min(0.3, 20 * linear_speed / angular_speed)
            rotations = np.degrees(back) * rng.uniform(0.6, 1.3) + wobble
            translations[:, 2] /= 2
    return rotations, translations, zooms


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
