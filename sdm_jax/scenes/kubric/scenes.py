"""Renders the Kubric scenes that a folder lacks, by handing them to Blender one by one."""

import contextlib
import dataclasses
import json
import logging
import shutil
import subprocess
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from tqdm import tqdm

from sdm_jax.errors import UserError
from sdm_jax.files import write_atomically
from sdm_jax.scenes.kubric import recipe
from sdm_jax.scenes.kubric.output import camera_to_kubric, to_quaternions
from sdm_jax.scenes.kubric.recipe import Assets, KubricScene
from sdm_jax.scenes.synthetic.recipe import FOCAL_LENGTH

WORKER = Path(__file__).with_name("worker.py")
FORMAT = 1
SCENES_PER_FOLDER = 1000
# Blender is restarted after this many scenes, which bounds the memory that it keeps between them.
SCENES_PER_START = 500

log = logging.getLogger(__name__)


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
                if answer.strip():
                    raise UserError(_failure_message(self.python, scene, answer.strip()))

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
            camera=dict(camera_to_kubric(scene.camera_to_world), focal_length=FOCAL_LENGTH),
            background=scene.background and str(scene.background),
            body=body
            and dict(
                mesh=str(body.mesh),
                sides=body.sides,
                quaternion=to_quaternions(body.rotation),
                positions=body.positions,
            ),
        )


def _failure_message(python: Path, scene: KubricScene, cause: str) -> str:
    used = (scene.background, scene.body and scene.body.mesh)
    files = " and ".join(str(path) for path in used if isinstance(path, Path))
    return (
        f"{python}: Blender failed ({cause}). "
        + (f"Check {files}, or rebuild" if files else "Rebuild")
        + " the environment with `make -B kubric`. Finished scenes are kept."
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
            recipe=recipe.VERSION,
            samples=self.blender.samples,
            denoise=self.blender.denoise,
            objects=self.objects.digest,
            backgrounds=self.backgrounds.digest,
        )

    def path(self, split: str, index: int) -> Path:
        return self.folder / split / f"{index // SCENES_PER_FOLDER:04d}" / f"{index:07d}"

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
        found: dict[str, set[str]] = {}
        for split in self.counts:
            found[split] = {path.name for path in (self.folder / split).glob("*/*")}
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
        scene = recipe.draw_scene(split, index, self.frames, objects, backgrounds)
        path = self.path(split, index)
        partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
        try:
            partial.mkdir(parents=True)
            render(scene, partial)
            with filelock.FileLock(self.folder / "lock"):
                # The manifest is written only once a scene has rendered, so that assets that fail
                # at once can be fixed without having to delete it.
                if not self._check_manifest():
                    write_atomically(
                        self._manifest_path, json.dumps(self.manifest).encode(), shared=True
                    )
                if not path.exists():
                    partial.rename(path)
        except OSError as error:
            raise UserError(
                f"{path}: cannot be written ({error.strerror}). Make room, or choose another "
                "config.data.root."
            ) from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    @property
    def _manifest_path(self) -> Path:
        return self.folder / "manifest.json"

    def _check_manifest(self) -> bool:
        """Returns whether a manifest exists, and refuses scenes rendered with other settings."""
        advice = "delete the folder to render it again, or choose another config.data.root."
        try:
            found = dict(json.loads(self._manifest_path.read_bytes()))
        except FileNotFoundError:
            # Another worker may just have finished its first scene. It writes the manifest first.
            if any(self.folder.glob("*/*/[0-9]*")) and not self._manifest_path.exists():
                raise UserError(f"{self.folder}: has scenes but no manifest; {advice}") from None
            return False
        except (OSError, TypeError, ValueError) as error:
            raise UserError(f"{self._manifest_path}: cannot be read ({error}); {advice}") from error
        for key, wanted in self.manifest.items():
            if found.get(key) != wanted:
                raise UserError(
                    f"{self.folder}: was rendered with {key} {found.get(key)}, not {wanted}. "
                    f"Give the config.data.kubric of that time, {advice}"
                )
        return True
