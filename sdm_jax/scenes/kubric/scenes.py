"""Samples the paper's Kubric scenes, and hands those that a folder lacks to Blender one by one.

They have MOVi-E's camera, and one object that drifts without gravity or spin. The splits, the kinds
of clip, the lens and the axes are those of the ray-cast scenes.
"""

import contextlib
import dataclasses
import functools
import json
import logging
import shutil
import subprocess
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from scipy.spatial.transform import Rotation
from tqdm import tqdm

from sdm_jax.errors import UserError
from sdm_jax.files import named_errors, write_atomically
from sdm_jax.labels import Label
from sdm_jax.scenes.folders import FILES_PER_FOLDER, MANIFEST, ROOT_KEY, check_manifest
from sdm_jax.scenes.kubric.output import camera_to_kubric, to_quaternions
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

WORKER = Path(__file__).with_name("worker.py")
FORMAT = 1
# Blender is restarted after this many scenes, which bounds the memory that it keeps between them.
SCENES_PER_START = 500

log = logging.getLogger(__name__)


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
            background = backgrounds[int(rng.integers(len(backgrounds)))] if backgrounds else None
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
            mesh = objects[int(rng.integers(len(objects)))]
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


@dataclasses.dataclass(frozen=True)
class Blender:
    """The settings with which Blender renders, and the means to start it."""

    python: Path  # the interpreter of Kubric's environment
    size: int
    fps: float
    samples: int  # rays per pixel
    denoise: bool
    threads: int  # 0 means one per core.

    @contextlib.contextmanager
    def start(self) -> Iterator[Callable[[KubricScene, Path], None]]:
        """Starts the worker process, and yields a function that renders a scene into a folder.

        That function returns once the scene is written.
        """
        if not shutil.which(self.python):
            raise UserError(
                f"{self.python}: Kubric's environment is not there. Run `make kubric` and then "
                "`sdm render` in the project's folder, or set config.data.kubric.python."
            )
        with (
            tempfile.TemporaryFile("w+", errors="replace") as log,
            # Without -I, our modules beside the worker would shadow any of the same name.
            subprocess.Popen(
                [self.python, "-I", WORKER],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            ) as process,
        ):

            def render(scene: KubricScene, folder: Path) -> None:
                assert process.stdin and process.stdout
                job = json.dumps(self.job(scene, folder), default=np.ndarray.tolist)
                # If the worker has died, the missing answer below reports it.
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.write(f"{job}\n".encode())
                answer = process.stdout.readline().decode(errors="replace")
                if not answer:
                    status = process.wait()
                    log.seek(0)
                    last = log.read().strip().rpartition("\n")[2]
                    answer = f"it stopped with status {status} after {last!r}"
                if cause := answer.strip():
                    used = (scene.background, scene.body and scene.body.mesh)
                    files = " and ".join(str(path) for path in used if isinstance(path, Path))
                    advice = f"Check {files}, or rebuild" if files else "Rebuild"
                    raise UserError(
                        f"{self.python}: Blender failed ({cause}). {advice} the environment with "
                        "`make -B kubric`. Finished scenes are kept."
                    )

            yield render

    def job(self, scene: KubricScene, folder: Path) -> dict[str, Any]:
        """Returns what the worker needs to render a scene, in Kubric's conventions."""
        asset_split = "test" if scene.split == "test" else "train"
        body = scene.body
        return dict(
            folder=str(folder),
            threads=self.threads,
            size=self.size,
            fps=self.fps,
            flags=dict(
                split=scene.split,
                objects_split=asset_split,
                backgrounds_split=asset_split,
                seed=scene.seed,
                samples=self.samples,
                denoise=self.denoise,
            ),
            camera=dict(camera_to_kubric(scene.camera_to_world), focal_length=shared.FOCAL_LENGTH),
            background=scene.background and str(scene.background),
            body=body
            and dict(
                mesh=str(body.mesh),
                sides=body.sides,
                quaternion=to_quaternions(body.rotation),
                positions=body.positions,
            ),
        )


@dataclasses.dataclass(frozen=True)
class Scenes:
    """The first scenes of some splits, stored under `root` as one folder each.

    A larger count adds scenes and changes none. Iterating gives each scene's split and index.
    """

    root: Path
    counts: Mapping[str, int]  # the number of scenes in each split
    frames: int
    objects: Assets
    backgrounds: Assets
    blender: Blender

    def __iter__(self) -> Iterator[tuple[str, int]]:
        return ((split, index) for split, count in self.counts.items() for index in range(count))

    @property
    def folder(self) -> Path:
        name = f"{self.blender.size}px_{self.frames}frames_{self.blender.fps:g}fps"
        return self.root / "kubric" / name

    @property
    def manifest(self) -> dict[str, Any]:
        """Every setting that determines a scene, apart from those that its path holds."""
        return dict(
            format=FORMAT,
            recipe=VERSION,
            samples=self.blender.samples,
            denoise=self.blender.denoise,
            objects=self.objects.digest,
            backgrounds=self.backgrounds.digest,
        )

    def path(self, split: str, index: int) -> Path:
        return self.folder / split / f"{index // FILES_PER_FOLDER:04d}" / f"{index:07d}"

    def stand_ins(self) -> Iterator[str]:
        """Yields a warning for each kind of asset that the user did not give."""
        for kind, stand_in in dict(objects="simple shapes", backgrounds="patterns").items():
            if not getattr(self, kind).train:
                yield (
                    f"config.data.kubric.{kind} is empty, so Kubric's {kind} are {stand_in}, "
                    "not the paper's."
                )

    def missing(self) -> list[tuple[str, int]]:
        """Returns each missing scene's split and index. It lists folders and opens no scene."""
        self._check_manifest()
        found = {x: {path.name for path in (self.folder / x).glob("*/*")} for x in self.counts}
        return [(split, index) for split, index in self if f"{index:07d}" not in found[split]]

    def render(self, worker: int = 0, workers: int = 1) -> int:
        """Renders the missing scenes whose index is `worker` modulo `workers`, and counts them."""
        todo = [(split, index) for split, index in self.missing() if index % workers == worker]
        if not todo:
            return 0
        # Sorting by index interleaves the splits, so that a bad asset in any of them shows early.
        todo.sort(key=lambda scene: scene[1])
        for line in self.stand_ins():
            log.warning("%s", line)
        with tqdm(desc="render kubric", total=len(todo), unit="scene", disable=None) as progress:
            for first in range(0, len(todo), SCENES_PER_START):
                with self.blender.start() as render:
                    for split, index in todo[first : first + SCENES_PER_START]:
                        self._write(split, index, render)
                        progress.update()
        return len(todo)

    def _write(self, split: str, index: int, render: Callable[[KubricScene, Path], None]) -> None:
        """Renders a scene so that it appears whole or not at all, even if two workers do so."""
        objects, backgrounds = self.objects.of(split), self.backgrounds.of(split)
        scene = draw_scene(split, index, self.frames, objects, backgrounds)
        path = self.path(split, index)
        partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
        with named_errors(path, ROOT_KEY), contextlib.ExitStack() as stack:
            partial.mkdir(parents=True)
            stack.callback(shutil.rmtree, partial, ignore_errors=True)
            render(scene, partial)
            with filelock.FileLock(self.folder / "lock"):
                # The manifest is written only once a scene has rendered, so that assets that fail
                # at once can be fixed without having to delete it.
                if not self._check_manifest():
                    content = json.dumps(self.manifest).encode()
                    write_atomically(self.folder / MANIFEST, content, shared=True)
                if not path.exists():
                    partial.rename(path)

    def _check_manifest(self) -> bool:
        return check_manifest(self.folder, self.manifest, "*/*/[0-9]*")
