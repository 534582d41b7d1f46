"""Manages the Kubric scenes that we render: their paths, which are missing, and rendering."""

import dataclasses
import json
import logging
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from shutil import rmtree
from typing import Any

import filelock
from tqdm import tqdm

from sdm_jax.data.kubric import recipe
from sdm_jax.data.kubric.assets import Assets
from sdm_jax.data.kubric.blender import Blender
from sdm_jax.errors import UserError
from sdm_jax.files import write_atomically

FORMAT = 1
SCENES_PER_FOLDER = 1000
# Blender is restarted after this many scenes, which bounds the memory that it keeps between them.
SCENES_PER_START = 500

log = logging.getLogger(__name__)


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

    def _write(
        self, split: str, index: int, render: Callable[[recipe.KubricScene, Path], None]
    ) -> None:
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
            rmtree(partial, ignore_errors=True)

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
