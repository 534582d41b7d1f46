"""Stores rendered clips with their ground truth as .npz files, and renders those that it lacks."""

import abc
import dataclasses
import io
import json
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from tqdm import tqdm

from sdm_jax.errors import UserError, named_damage
from sdm_jax.files import named_errors
from sdm_jax.labels import Label
from sdm_jax.scenes.synthetic import raycast, recipe
from sdm_jax.scenes.synthetic.raycast import RenderedClip
from sdm_jax.scenes.world import clips, layout
from sdm_jax.scenes.world.clips import WorldClip

FORMAT = 1
MANIFEST = "manifest.json"
FILES_PER_FOLDER = 1000
ROOT_KEY = "config.data.root"

Clip = TypeVar("Clip", RenderedClip, WorldClip)


def check_manifest(folder: Path, wanted: dict[str, Any], scenes: str) -> bool:
    """Returns whether a folder has a manifest, and refuses one that was rendered otherwise.

    Args:
        folder: The folder of rendered scenes, which need not exist.
        wanted: Every version and setting that decides a scene, apart from those in its path.
        scenes: The pattern of the scenes' paths within the folder.
    """
    path, advice = folder / MANIFEST, f"Delete the folder to render anew, or change {ROOT_KEY}."
    with named_errors(folder, ROOT_KEY):
        # Another worker may be beginning. It writes the manifest before its first scene.
        if not path.exists() and not any(folder.glob(scenes)):
            return False
        if not path.exists():
            raise UserError(f"{folder}: has scenes but no manifest. {advice}")
        content = path.read_bytes()
    with named_damage(f"{folder}: has a damaged manifest. {advice}"):
        found = dict(json.loads(content))
    for key, value in wanted.items():
        if found.get(key) != value:
            raise UserError(
                f"{folder}: was rendered with {key} {found.get(key)!r}, not {value!r}. {advice}"
            )
    return True


@dataclasses.dataclass(frozen=True)
class ClipFolder(abc.ABC, Generic[Clip]):
    """The first `count` clips of a split, stored under `root` as one file each.

    A larger count adds clips and changes none. A subclass says how a clip is rendered.
    """

    source: ClassVar[str]  # the source's name in `data.mix`, which also names its folder
    kind: ClassVar[Any]  # the class of a clip, whose fields a file holds
    root: Path
    split: str
    count: int
    frames: int
    size: int
    fps: float

    @property
    @abc.abstractmethod
    def versions(self) -> dict[str, Any]:
        """The versions of the file format and of the scenes, which the manifest records."""

    @abc.abstractmethod
    def clip(self, index: int) -> Clip:
        """Renders a clip in memory, whether or not it has a file."""

    @property
    def folder(self) -> Path:
        rate = repr(float(self.fps)).removesuffix(".0")
        name = f"{self.size}px_{self.frames}frames_{rate}fps"
        return Path(self.root) / self.source / name / self.split

    def path(self, index: int) -> Path:
        return self.folder / f"{index // FILES_PER_FOLDER:04d}" / f"{index:07d}.npz"

    def missing(self) -> list[int]:
        """Returns the indices of clips that have no file. It lists folders and opens no clip."""
        self._check_manifest()
        found = {name for *_, names in os.walk(self.folder) for name in names}
        return [index for index in range(self.count) if f"{index:07d}.npz" not in found]

    def render(self, worker: int = 0, workers: int = 1) -> int:
        """Renders the missing clips whose index is `worker` modulo `workers`, and counts them."""
        return self.render_these([i for i in self.missing() if i % workers == worker])

    def render_these(self, todo: list[int]) -> int:
        """Renders and writes the clips with the indices in `todo`, and returns their number."""
        if not todo:
            return 0
        if not self._check_manifest():
            _write(self.folder / MANIFEST, json.dumps(self.versions).encode())
        for index in tqdm(todo, f"render {self.split}", unit="clip", mininterval=1):
            _write(self.path(index), _encoded(self.clip(index)))
        return len(todo)

    def read(self, index: int) -> Clip:
        """Reads a rendered clip with its ground truth."""
        arrays = self._read(index, *(field.name for field in dataclasses.fields(self.kind)))
        arrays.update(depth=np.float32(arrays["depth"]), label=Label(int(arrays["label"])))
        return self.kind(**arrays)

    def read_frames(self, index: int) -> np.ndarray:
        """Reads the frames of a rendered clip, as uint8 [T, H, W, 3]."""
        return self._read(index, "frames")["frames"]

    def _read(self, index: int, *names: str) -> dict[str, Any]:
        self._check_manifest()
        path, render = self.path(index), "`sdm render` with this config"
        if not os.access(path, os.R_OK):
            raise UserError(f"{path}: is not rendered yet, or may not be read. Run {render}.")
        damaged = f"{path}: is cut short or damaged. Delete it and run {render}."
        with named_damage(damaged), zipfile.ZipFile(path) as archive:
            # Reading a member whole checks its CRC before NumPy parses it.
            return {name: np.load(io.BytesIO(archive.read(f"{name}.npy"))) for name in names}

    def _check_manifest(self) -> bool:
        return check_manifest(self.folder, self.versions, "[0-9]*")


class Clips(ClipFolder[RenderedClip]):
    """A folder of ray-cast clips, whose scenes come from `recipe.py`."""

    source, kind = "synthetic", RenderedClip

    @property
    def versions(self) -> dict[str, Any]:
        return dict(format=FORMAT, recipe=recipe.VERSION)

    def clip(self, index: int) -> RenderedClip:
        return raycast.render_clip(self.split, index, self.frames, self.size, self.fps)


@dataclasses.dataclass(frozen=True)
class WorldClips(ClipFolder[WorldClip]):
    """A folder of natural scenes, whose textures may be cropped from `photos`."""

    source, kind = "world", WorldClip
    photos: tuple[Path, ...] = dataclasses.field(default=(), repr=False)
    photos_digest: str = ""  # It changes when the content of the photos does.

    @property
    def versions(self) -> dict[str, Any]:
        return dict(format=FORMAT, recipe=layout.VERSION, photos=self.photos_digest)

    def clip(self, index: int) -> WorldClip:
        return clips.render_clip(self.split, index, self.frames, self.size, self.photos)


def _encoded(clip: RenderedClip | WorldClip) -> bytes:
    """Returns the bytes of an .npz file that holds a clip's fields, with its depth in float16.

    `np.savez_compressed` is not used, because it has no choice of compression level and is slower.
    """
    arrays = vars(clip) | dict(depth=np.float16(clip.depth), label=np.uint8(clip.label))
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            np.save(member := io.BytesIO(), np.asarray(array), allow_pickle=False)
            # A ZipInfo has a fixed date, so equal clips give equal bytes.
            entry = zipfile.ZipInfo(f"{name}.npy")
            archive.writestr(entry, member.getvalue(), zipfile.ZIP_DEFLATED, compresslevel=1)
    return buffer.getvalue()


def _write(path: Path, content: bytes) -> None:
    """Writes a file so that it appears whole or not at all, even if two workers write it.

    Unlike `write_atomically`, it does not wait for the disk, since a clip can be rendered again.
    """
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    with named_errors(path, ROOT_KEY):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
