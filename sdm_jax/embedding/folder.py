"""Keeps a folder of embedded videos: its manifest, and which file belongs to which video."""

import copy
import dataclasses
import io
import json
import logging
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from sdm_jax.data.sources.source import fingerprint
from sdm_jax.embedding.index import IndexedShot, IndexedVideo, encode, outlined
from sdm_jax.errors import UserError, check_format, named_damage, printable
from sdm_jax.files import is_there, write_atomically

FORMAT_VERSION = 2
MANIFEST = "embedding.json"
MAX_STEM_BYTES = 200  # leaves room for suffixes in a name of 255
_ABOUT = ("source", "fingerprint", "model", "probes")
_LATER = ("checksum", "stat")  # The first release did not write these.

log = logging.getLogger(__name__)


def read_manifest(folder: Path) -> dict[str, Any]:
    """Reads the embedding.json of a folder, which says what model and window it is for."""
    path = folder / MANIFEST
    with named_damage(
        f"{path}: is missing or damaged. Give a folder that was the --out of `sdm embed`, or "
        "embed into a new one."
    ):
        manifest = json.loads(path.read_bytes())
        check_format(path, manifest["format"], FORMAT_VERSION)
        stamps(manifest)  # raises if a field is missing
    return manifest


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    write_atomically(folder / MANIFEST, json.dumps(manifest, indent=1).encode())


def stamps(manifest: dict[str, Any]) -> tuple[str, str]:
    """Returns two digests: one of the model and window, and one of the probes."""
    probes = copy.deepcopy(manifest["probes"])
    for probe in probes.values():
        for column in probe["columns"]:
            column.pop("near_chance", None)  # It follows from the rest, and was added later.
    return fingerprint(manifest["model"], manifest["window"]), fingerprint(probes)


@dataclasses.dataclass(frozen=True)
class Entry:
    """One embedded video: the path of its .npz, and what that file says about its origin."""

    path: Path
    source: str  # the video's absolute path
    fingerprint: str  # of its content
    model: str  # the two `stamps`
    probes: str
    checksum: str = ""  # of all its bytes, where the fingerprint only samples them
    stat: str = ""  # of its size and times, which spare reading it again

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Reads an entry without its arrays, or returns None if the file is not an entry."""
        try:
            with np.load(path, allow_pickle=False) as file:
                later = (str(file.get(x, "")) for x in _LATER)
                return cls(path, *(str(file[x]) for x in _ABOUT), *later)
        except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile):
            return None

    @property
    def table(self) -> Path:
        return self.path.with_suffix(".motion.csv")

    @property
    def plot(self) -> Path:
        return self.path.with_suffix(".motion.png")

    def arrays(self) -> dict[str, np.ndarray]:
        """Reads the tokens, and what is saved with them. Raises UserError if they are damaged."""
        damaged = f"{self.path}: is damaged. Delete it and embed its video again."
        with named_damage(damaged, zipfile.BadZipFile), np.load(self.path) as file:
            needed = {x: np.asarray_chkfinite(file[x]) for x in ("primary", "residual", "times")}
            return needed | {x: file[x] for x in ("cuts", "steps", "object") if x in file}

    def write(self, **arrays: Any) -> None:
        """Writes the .npz with these arrays, atomically."""
        about: Any = {name: getattr(self, name) for name in (*_ABOUT, *_LATER)}
        np.savez(buffer := io.BytesIO(), format=FORMAT_VERSION, **about, **arrays)
        write_atomically(self.path, buffer.getvalue())

    def spare_edits(self, table: bytes | None = None) -> None:
        """Renames a table that is newer than the .npz, which we write last, so that it is kept.

        A `table` that is about to be written needs no second copy.
        """
        if not self.table.is_file():
            return
        changed = self.table.stat().st_mtime_ns
        if self.path.exists() and changed <= self.path.stat().st_mtime_ns:
            return
        if self.table.read_bytes() != table:
            kept = self.table.rename(self.table.with_suffix(f".edited-{changed // 10**6}.csv"))
            log.warning("%s is not as we wrote it, so it is kept as %s.", self.table, kept.name)

    def remove(self) -> None:
        """Deletes the video's outputs, beginning with the one that marks it finished."""
        self.spare_edits()
        for path in (self.path, self.table, self.plot):
            path.unlink(missing_ok=True)


def entries(folder: Path, manifest: dict[str, Any]) -> list[Entry]:
    """Lists the entries of the manifest's model and window. A subfolder may hold others."""
    model, _ = stamps(manifest)
    return [x for x in map(Entry.read, sorted(folder.rglob("*.npz"))) if x and x.model == model]


def index_of(folder: Path) -> bytes:
    """Reads every entry, and returns the folder's index. A damaged entry is named and left out."""
    manifest = read_manifest(folder)
    found = [x for x in entries(folder, manifest) if x.probes == stamps(manifest)[1]]
    present = {x for x in found if is_there(x.source)}
    contents = {x.fingerprint for x in present}

    def videos() -> Iterator[tuple[IndexedVideo, list[IndexedShot]]]:
        for x in found:
            if x not in present and x.fingerprint in contents:
                continue  # It was renamed and then embedded again.
            try:
                arrays = x.arrays()
            except UserError as error:
                log.warning("%s", printable(str(error)))
                continue
            cuts = arrays.get("cuts", np.empty(0))
            bounds = [0.0, *np.unique(cuts[np.isfinite(cuts)]), arrays["times"][-1]]
            name = str(x.path.relative_to(folder))
            video = IndexedVideo(x.source, x.checksum, x.stat, x.fingerprint, name)
            yield video, outlined(arrays, bounds, manifest)

    return encode(videos())


class Places:
    """Gives each video a file that no other has, in this run or an earlier one."""

    def __init__(self, folder: Path, model: str) -> None:
        self._folder, self._model = folder, model
        self._claimed: set[str] = set()  # without case, as some file systems compare names

    def claim(self, stem: Path, source: str, content: str) -> Path:
        """Returns the path for a video's .npz.

        That is STEM.npz, unless another video has it. Then a hash of the video's path is added.

        Args:
            stem: The wanted path within the folder, without a suffix.
            source: The video's absolute path.
            content: The video's fingerprint, by which one that has moved is recognised.
        """
        name = os.fsencode(stem.name)[:MAX_STEM_BYTES].decode(errors="ignore") or "video"
        plain = self._folder / stem.parent / f"{name}.npz"
        hashed = plain.with_name(f"{name}-{fingerprint(source, self._model)[:10]}.npz")
        free = str(plain).casefold() not in self._claimed and not hashed.exists()
        if free and plain.exists():
            free = self._is_of(Entry.read(plain), source, content)
        self._claimed.add(str(path := plain if free else hashed).casefold())
        return path

    def _is_of(self, entry: Entry | None, source: str, content: str) -> bool:
        if not entry or entry.model != self._model:
            return False
        moved = entry.fingerprint == content and not is_there(entry.source)
        return entry.source == source or moved


def check_dtype(folder: Path, found: dict[str, Any], wanted: dict[str, Any]) -> None:
    """Refuses to mix the results of two values of `--dtype`, given a manifest of each."""
    if (dtype := found.get("dtype", "float32")) != wanted.get("dtype", "float32"):
        raise UserError(f"{folder}: was made with --dtype {dtype}. Give that, or another --out.")
