"""The paper's Kubric scenes: MOVi-E's camera, and one object that drifts without gravity or spin.

The splits, the kinds of clip, the lens and the axes are those of the ray-cast scenes.
"""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from sdm_jax.errors import UserError
from sdm_jax.labels import Label
from sdm_jax.scenes.synthetic import recipe as shared

VERSION = 1  # Raise it with any change that alters a scene, here or in the worker.

SHAPES = ("cube", "uv_sphere", "cylinder", "cone")  # Blender's primitives

CAMERA_DISTANCE = (8.0, 12.0)  # from the origin
CAMERA_HEIGHT = 0.1  # the minimum
TRAVEL = (0.5, 4.0)  # the distance that the object, or a moving camera, covers in a whole clip
OBJECT_LONGEST_SIDE = (0.75, 3.0)
OBJECT_SHORTEST_SIDE = 1.0  # the minimum
OBJECT_REGION = ((-1.5, -1.5, 2.0), (1.5, 1.5, 3.5))  # Its centre is here at one moment.

OBJECT_DRAWS = 100  # attempts to sample an object that is thick enough
SEEDS = 100  # attempts to sample a scene that passes the checks


@dataclasses.dataclass(frozen=True)
class Body:
    """The foreground object: a mesh that is scaled to fill a box, and the path of that box."""

    mesh: Path | str  # an .obj file, or one of SHAPES
    sides: np.ndarray  # [3], the sides of its bounding box
    rotation: np.ndarray  # [3, 3], from its own axes to the world's
    positions: np.ndarray  # [T, 3], the path of the box's centre


@dataclasses.dataclass(frozen=True)
class KubricScene:
    """Everything that Blender needs to know of one scene of T frames."""

    split: str
    camera_to_world: np.ndarray  # [T, 4, 4]
    body: Body | None  # A static scene has none.
    background: Path | None  # a panorama; None for a pattern
    seed: int  # It seeds the generated patterns and their light.


def draw_scene(
    split: str, index: int, frames: int, objects: Sequence[Path], backgrounds: Sequence[Path]
) -> KubricScene:
    """Samples one scene. The result is a pure function of the arguments.

    Args:
        split: The split that the scene belongs to.
        index: The scene's number within the split.
        frames: The number of frames.
        objects: That split's .obj files. Without any, the object is one of `SHAPES`.
        backgrounds: That split's panoramas. Without any, the background is a pattern.

    Raises:
        UserError: If no object passes the checks in `SEEDS` attempts.
    """
    label = shared.label_of(split, index)
    for attempt in range(SEEDS):
        rng = np.random.default_rng([shared.SPLITS.index(split), index, attempt])
        cameras = _draw_cameras(rng, frames, moving=label != Label.STATIC_CAMERA)
        body = None if label == Label.STATIC_SCENE else _draw_body(rng, frames, objects)
        if body is None or is_valid_body(body, cameras):
            background = _pick(rng, backgrounds) if backgrounds else None
            return KubricScene(split, cameras, body, background, seed=int(rng.integers(2**63)))
    raise UserError(
        f"config.data.kubric.objects: none of the {split} split's {len(objects)} objects passed "
        f"the checks in {SEEDS} scenes. Add some that are over a third as thick as they are long."
    )


def is_valid_body(body: Body, camera_to_world: np.ndarray) -> bool:
    """Returns whether the body is thick enough, and its box stays above the ground and in view."""
    axes = body.rotation * body.sides / 2  # This maps the cube from -1 to 1 onto the box.
    box = shared.Body(shared.Shape.CUBE, 1.0, axes, np.zeros(3), body.positions)
    return bool(
        body.sides.min() >= OBJECT_SHORTEST_SIDE
        and body.positions[:, 2].min() >= np.abs(axes[2]).sum()
        and shared.is_visible(box, camera_to_world)
    )


def _draw_cameras(rng: np.random.Generator, frames: int, moving: bool) -> np.ndarray:
    near, far = CAMERA_DISTANCE
    travel = rng.uniform(*TRAVEL) if moving else 0.0
    while True:
        path = _draw_line(rng, frames, rng.uniform(-far, far, size=3), travel)
        distance = np.linalg.norm(path, axis=-1)
        if near <= distance.min() and distance.max() <= far and path[:, 2].min() > CAMERA_HEIGHT:
            return shared.look_at(path)


def _draw_body(rng: np.random.Generator, frames: int, objects: Sequence[Path]) -> Body:
    mesh: Path | str
    for _ in range(OBJECT_DRAWS):
        if objects:
            mesh = _pick(rng, objects)
            proportions = measure(mesh)
        else:
            mesh = str(rng.choice(SHAPES))
            proportions = rng.permutation([1.0, *rng.uniform(0.6, 1.0, size=2)])
        sides = rng.uniform(*OBJECT_LONGEST_SIDE) * proportions
        if sides.min() >= OBJECT_SHORTEST_SIDE:
            break
    rotation = Rotation.from_quat(rng.normal(size=4)).as_matrix()
    positions = _draw_line(rng, frames, rng.uniform(*OBJECT_REGION), rng.uniform(*TRAVEL))
    return Body(mesh, sides, rotation, positions)


def _draw_line(
    rng: np.random.Generator, frames: int, place: np.ndarray, length: float
) -> np.ndarray:
    """Samples evenly spaced points [T, 3] on a line that passes `place` [3] at a random moment."""
    heading = rng.normal(size=3)
    progress = np.linspace(0, 1, frames) - rng.uniform()
    return place + progress[:, None] * length * heading / np.linalg.norm(heading)


def _pick(rng: np.random.Generator, files: Sequence[Path]) -> Path:
    return files[int(rng.integers(len(files)))]


@dataclasses.dataclass(frozen=True)
class Assets:
    """The files of one kind of asset. Without any, scenes use simple shapes or patterns."""

    train: tuple[Path, ...] = ()
    test: tuple[Path, ...] = ()
    digest: str = "built-in"

    def of(self, split: str) -> tuple[Path, ...]:
        """Returns the files that a split may use. All splits but "test" use the training files."""
        return self.test if split == "test" else self.train


@functools.cache
def measure(path: Path) -> np.ndarray:
    """Returns the sides [3] of an .obj file's bounding box, as fractions of the longest."""
    try:
        rows = (line.split() for line in path.read_bytes().splitlines())
        vertices = np.array([row[1:4] for row in rows if row[:1] == [b"v"]], float)
        sides = np.ptp(vertices, axis=0)
        if sides.shape != (3,) or not 0 < sides.max() < np.inf:
            raise ValueError("its vertices span no space")
    except (OSError, ValueError) as error:
        raise UserError(
            f"{path}: cannot be read as a mesh ({error}). Replace or remove it."
        ) from error
    return sides / sides.max()
