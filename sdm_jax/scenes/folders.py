"""Stores rendered clips with their ground truth as .npz files, and renders those that it lacks."""

import abc
import dataclasses
import io
import json
import math
import numbers
import os
import uuid
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike
from tqdm import tqdm

from sdm_jax.errors import MALFORMED, UserError
from sdm_jax.labels import Label
from sdm_jax.scenes.synthetic import raycast as synthetic
from sdm_jax.scenes.synthetic import recipe
from sdm_jax.scenes.synthetic.raycast import RenderedClip
from sdm_jax.scenes.synthetic.recipe import SPLITS
from sdm_jax.scenes.world import clips as world
from sdm_jax.scenes.world import layout
from sdm_jax.scenes.world.clips import WorldClip

FILES_PER_FOLDER = 1000

FORMAT = 1

_WORLD_FIELDS = dict(
    frames=np.uint8,
    depth=np.float16,
    movers=np.uint8,
    camera_to_world=np.float64,
    intrinsics=np.float64,
    mover_positions=np.float64,
    label=np.uint8,
)
_RAY_CAST_FIELDS = dict(
    frames=np.uint8,
    depth=np.float16,
    mask=np.bool_,
    camera_to_world=np.float64,
    intrinsics=np.float64,
    object_positions=np.float64,
    label=np.uint8,
)
# zipfile, zlib and NumPy raise one of these for a damaged file, depending on which bytes are wrong.
_DAMAGE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, *MALFORMED)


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
        return _read_arrays(self.path(index), "frames")["frames"]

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
        return dict(format=FORMAT, recipe=recipe.VERSION)

    def label(self, index: int) -> Label:
        return recipe.label_of(self.split, index)

    def encoded(self, index: int) -> bytes:
        clip = synthetic.render_clip(self.split, index, self.frames, self.size, self.fps)
        return _encode_fields(clip, _RAY_CAST_FIELDS)

    def read(self, index: int) -> RenderedClip:
        self._check_manifest()
        return RenderedClip(**_read_fields(self.path(index), *_RAY_CAST_FIELDS))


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


@dataclasses.dataclass(frozen=True)
class WorldClips(ClipFolder):
    """A folder of natural scenes, whose textures may be cropped from `photos`."""

    source = "world"
    photos: tuple[Path, ...] = dataclasses.field(default=(), repr=False)
    photos_digest: str = ""  # It changes when the content of the photos does.

    @property
    def versions(self) -> dict[str, Any]:
        return dict(format=FORMAT, recipe=layout.VERSION, photos=self.photos_digest)

    def clip(self, index: int) -> WorldClip:
        """Renders a clip in memory, whether or not it has a file."""
        return world.render_clip(self.split, index, self.frames, self.size, self.photos)

    def encoded(self, index: int) -> bytes:
        return _encode_fields(self.clip(index), _WORLD_FIELDS)

    def read(self, index: int) -> WorldClip:
        self._check_manifest()
        return WorldClip(**_read_fields(self.path(index), *_WORLD_FIELDS))


def _encode_fields(clip: object, stored_as: Mapping[str, DTypeLike]) -> bytes:
    """Returns the bytes of an .npz file that holds some of a clip's attributes.

    `np.savez_compressed` is not used, because it has no choice of compression level and is slower.

    Args:
        clip: Any object that has the attributes that `stored_as` names.
        stored_as: The dtype in which to store each attribute.
    """
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, dtype in stored_as.items():
            member = io.BytesIO()
            np.save(member, np.asarray(getattr(clip, name), dtype), allow_pickle=False)
            # A ZipInfo has a fixed date, so equal clips give equal bytes.
            entry = zipfile.ZipInfo(f"{name}.npy")
            archive.writestr(entry, member.getvalue(), zipfile.ZIP_DEFLATED, compresslevel=1)
    return buffer.getvalue()


def _read_fields(path: Path, *names: str) -> dict[str, Any]:
    """Reads the named fields of a clip file, with `depth` as float32 and `label` as a `Label`.

    `names` must include both of those.
    """
    arrays = _read_arrays(path, *names)
    return arrays | dict(
        depth=arrays["depth"].astype(np.float32), label=Label(int(arrays["label"]))
    )


def _read_arrays(path: Path, *names: str) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            # Reading a member whole checks its CRC before NumPy parses it.
            members = {name: archive.read(f"{name}.npy") for name in names}
        return {name: np.load(io.BytesIO(m), allow_pickle=False) for name, m in members.items()}
    except FileNotFoundError as error:
        raise UserError(
            f"{path}: is not rendered yet. Run `sdm render` with this config."
        ) from error
    except PermissionError as error:
        raise UserError(f"{path}: {error.strerror}. Make it readable.") from error
    except _DAMAGE_ERRORS as error:
        raise UserError(
            f"{path}: is cut short or damaged. Delete it and run `sdm render` with this config."
        ) from error
