"""Samples how the camera of a natural scene moves. It needs only NumPy and SciPy.

Cameras have OpenCV axes (x right, y down, z forward), and the world has z up. The unit of length is
the distance to what is being filmed. Speeds are per frame, so a clip is the same at any rate.
"""

import enum
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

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


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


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
