"""A folder of synthetic clips, which can render the clips that it lacks."""

import abc
import dataclasses
import json
import math
import numbers
import os
import uuid
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from tqdm import tqdm

from sdm_jax.data.labels import Label
from sdm_jax.data.synthetic import clip_file, raycast, recipe
from sdm_jax.data.synthetic.clip_file import RenderedClip
from sdm_jax.data.synthetic.recipe import SPLITS
from sdm_jax.errors import UserError

__all__ = ["SPLITS", "Clips", "RenderedClip", "render_clip"]

FILES_PER_FOLDER = 1000


def render_clip(split: str, index: int, frames: int, size: int, fps: float) -> RenderedClip:
    """Renders one ray-cast clip in memory. The result is a pure function of the arguments.

    Args:
        split: One of `SPLITS`.
        index: The clip's number within the split.
        frames: The number of frames.
        size: The height and width of a frame, in pixels.
        fps: The number of frames per second of the scene's time.
    """
    scene = recipe.draw_scene(split, index, frames, fps)
    positions = np.full((frames, 3), np.nan) if scene.body is None else scene.body.positions
    images = raycast.render_scene(scene, size)
    return RenderedClip(
        *images, scene.camera_to_world, recipe.intrinsics(size), positions, scene.label
    )


@dataclasses.dataclass(frozen=True)
class ClipFolder(abc.ABC):
    """The first `count` clips of a split, stored under `root` as one file each.

    A larger count adds clips and changes none. A subclass says how a clip is rendered.
    """

    source: ClassVar[str]  # the source's name in `data.mix`, which also names its folder
    root: Path
    split: str
    count: int
    frames: int
    size: int
    fps: float

    def __post_init__(self) -> None:
        if self.split not in SPLITS:
            raise UserError(f"Synthetic clips have no split {self.split!r}. Use one of {SPLITS}.")
        for name, minimum in dict(count=0, frames=1, size=1).items():
            value = getattr(self, name)
            if not (isinstance(value, numbers.Integral) and int(value) >= minimum):
                raise UserError(
                    f"Synthetic clips: {name} is {value!r}. Give a whole number, {minimum} or more."
                )
        if not (isinstance(self.fps, numbers.Real) and 0 < float(self.fps) < math.inf):
            raise UserError(f"Synthetic clips: fps is {self.fps!r}. Give a rate above 0.")

    @property
    def folder(self) -> Path:
        rate = repr(float(self.fps)).removesuffix(".0")
        name = f"{self.size}px_{self.frames}frames_{rate}fps"
        return Path(self.root) / self.source / name / self.split

    def path(self, index: int) -> Path:
        return self._subfolder(index) / _file_name(index)

    @property
    @abc.abstractmethod
    def versions(self) -> dict[str, Any]:
        """The versions of the file format and of the scenes, which the manifest records."""

    @abc.abstractmethod
    def encoded(self, index: int) -> bytes:
        """Renders a clip and returns the bytes of its file."""

    def missing(self) -> list[int]:
        """Returns the indices of clips that have no file. It lists folders and opens no clip."""
        self._check_manifest()
        absent: list[int] = []
        for start in range(0, self.count, FILES_PER_FOLDER):
            names = _names_in(self._subfolder(start))
            indices = range(start, min(start + FILES_PER_FOLDER, self.count))
            absent += (i for i in indices if _file_name(i) not in names)
        return absent

    def render(self, worker: int = 0, workers: int = 1) -> int:
        """Renders the missing clips whose index is `worker` modulo `workers`, and counts them."""
        return self.render_these([i for i in self.missing() if i % workers == worker])

    def render_these(self, todo: list[int]) -> int:
        """Renders and writes the clips with the indices in `todo`, and returns their number."""
        if not todo:
            return 0
        if not self._manifest_path.exists():
            _write(self._manifest_path, json.dumps(self.versions).encode())
        for index in tqdm(todo, desc=f"render {self.split}", unit="clip", mininterval=1):
            _write(self.path(index), self.encoded(index))
        return len(todo)

    def read_frames(self, index: int) -> np.ndarray:
        """Reads the frames of a rendered clip, as uint8 [T, H, W, 3]."""
        self._check_manifest()
        return clip_file.read_frames(self.path(index))

    @property
    def _manifest_path(self) -> Path:
        return self.folder / "manifest.json"

    def _subfolder(self, index: int) -> Path:
        return self.folder / f"{index // FILES_PER_FOLDER:04d}"

    def _check_manifest(self) -> None:
        """Raises a UserError if the folder may hold clips that another version rendered."""
        advice = "Delete the folder to render it again, or choose another data.root."
        try:
            found = json.loads(self._manifest_path.read_bytes())
        except FileNotFoundError:
            # Another worker may just have begun. It writes the manifest before any subfolder.
            if any(map(str.isdigit, _names_in(self.folder))) and not self._manifest_path.exists():
                raise UserError(f"{self.folder}: has clips but no manifest. {advice}") from None
            return
        except OSError as error:
            raise UserError(f"{self._manifest_path}: {error.strerror}. Check data.root.") from error
        except ValueError as error:
            raise UserError(f"{self.folder}: has a damaged manifest. {advice}") from error
        if found != self.versions:
            raise UserError(
                f"{self.folder}: was rendered as {found}, but this version renders "
                f"{self.versions}. {advice}"
            )


class Clips(ClipFolder):
    """A folder of ray-cast clips, whose scenes come from `recipe.py`."""

    source = "synthetic"

    @property
    def versions(self) -> dict[str, Any]:
        return dict(format=clip_file.FORMAT, recipe=recipe.VERSION)

    def label(self, index: int) -> Label:
        return recipe.label_of(self.split, index)

    def encoded(self, index: int) -> bytes:
        return clip_file.encode(render_clip(self.split, index, self.frames, self.size, self.fps))

    def read(self, index: int) -> RenderedClip:
        self._check_manifest()
        return clip_file.read_clip(self.path(index))


def _file_name(index: int) -> str:
    return f"{index:07d}.npz"


def _names_in(folder: Path) -> set[str]:
    try:
        return set(os.listdir(folder))  # noqa: PTH208, as a Path per clip is far slower.
    except FileNotFoundError:
        return set()
    except OSError as error:
        raise UserError(f"{folder}: {error.strerror}. Check data.root.") from error


def _write(path: Path, content: bytes) -> None:
    """Writes a file so that it appears whole or not at all, even if two workers write it."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(
            f"{path}: cannot be written ({error.strerror}). Make room, or choose another data.root."
        ) from error
