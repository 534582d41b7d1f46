"""Reads a feature store. docs/scaling.md gives the layout.

Axes: V videos, T frames, N patches, C stored channels, F backbone channels.
"""

import contextlib
import dataclasses
import functools
import json
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import xxhash

from sdm_jax.data import batch, shards
from sdm_jax.data.projection import Projection
from sdm_jax.errors import UserError, check_format, named_damage
from sdm_jax.files import npz_bytes, write_atomically

FORMAT_VERSION = 1
MANIFEST, PROJECTION = "manifest.json", "projection.safetensors"
INDEX, SHARDS = "index.npz", "shards"  # Each source's folder has these.
NEW_STORE = "make another store with --config.data.store=NEW"


def proposed_projection(folder: Path, digest: str | None) -> Path:
    """Returns the path at which a projection waits until the manifest names it.

    Several hosts may each propose one.
    """
    return folder / f"{digest}.{PROJECTION}"


def layout(manifest: dict[str, Any]) -> dict[str, list[jax.ShapeDtypeStruct]]:
    """Returns one frame's fields for each part of a shard. Training reads only the first part."""
    if manifest["feed"] == "frames":
        return dict(frames=batch.frame_fields(manifest["image_size"]))
    channels = manifest["backbone_channels"]
    return dict(
        patches=batch.feature_fields(manifest["patches"], manifest["projection"] or channels),
        pooled=[jax.ShapeDtypeStruct((channels,), np.float32)] * 2,
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Store:
    """Holds the frames, or one backbone's features, of the videos of any number of sources."""

    folder: Path
    manifest: dict[str, Any] = dataclasses.field(repr=False)
    projection: Projection | None = dataclasses.field(repr=False)

    @classmethod
    def open(cls, folder: str | Path) -> Self:
        """Opens a store, or raises a UserError if it is missing, damaged or of another format."""
        path = Path(folder, MANIFEST)
        if not path.is_file():
            raise UserError(f"{folder}: is not a feature store. Run `sdm extract` to make one.")
        with named_damage(f"{path}: cannot be read. Restore it, or {NEW_STORE}."):
            manifest = dict(feed="features", brightness=0) | json.loads(path.read_bytes())
            check_format(path, manifest["format"], FORMAT_VERSION)
        path = Path(folder, PROJECTION)
        chosen = proposed_projection(path.parent, manifest.get("projection_digest"))
        if chosen.exists():
            with contextlib.suppress(FileNotFoundError):  # Another process has just moved it.
                chosen.replace(path)
        projection = Projection.restore(path) if manifest["projection"] else None
        if projection and projection.digest != manifest["projection_digest"]:
            raise UserError(f"{path}: is not this store's projection. Restore it, or {NEW_STORE}.")
        return cls(Path(folder), manifest, projection)

    @functools.cached_property
    def layout(self) -> dict[str, list[jax.ShapeDtypeStruct]]:
        return layout(self.manifest)

    @property
    def fields(self) -> list[jax.ShapeDtypeStruct]:
        """The shapes and dtypes of the arrays that training reads for one frame."""
        return next(iter(self.layout.values()))

    @functools.cached_property
    def frame_bytes(self) -> int:
        return batch.count_bytes(self.fields)

    def has(self, source: str) -> bool:
        """Returns whether an extraction of the source has finished."""
        return (self.folder / source / INDEX).exists()

    def table(self, source: str) -> "Table":
        """Returns the source's videos as of its last finished extraction."""
        if not self.has(source):
            raise UserError(f"{self.folder}: has no finished {source!r}. Run {shards.EXTRACT}.")
        path = self.folder / source / INDEX
        damaged = f"{path}: is damaged. Run {shards.EXTRACT}, which rebuilds it."
        with named_damage(damaged), path.open("rb") as file:
            table = Table(self, source, **np.load(file, allow_pickle=False))
        table.check_sizes()
        return table


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Table:
    """Lists and reads one source's videos, sorted by name. Many threads may read at once."""

    store: Store
    source: str
    stamp: np.ndarray  # str [], the source's stamp when it was extracted
    names: np.ndarray  # str [V]
    labels: np.ndarray  # int [V], values of Label
    held_out: np.ndarray  # bool [V]
    fingerprints: np.ndarray  # str [V]
    shards: np.ndarray  # str [V]
    rows: np.ndarray  # int [V], the row of each video's first frame in its shard
    frames: np.ndarray  # int [V]

    def __len__(self) -> int:
        return len(self.names)

    @functools.cached_property
    def digest(self) -> str:
        """A hash of which videos there are, whatever shards they fell into."""
        columns = (self.names, self.labels, self.held_out, self.fingerprints)
        state, rows = xxhash.xxh3_64(), 4096
        for start in range(0, len(self), rows):
            state.update(json.dumps([x[start : start + rows].tolist() for x in columns]).encode())
        return state.hexdigest()

    def read_into(self, video: int, start: int, *arrays: np.ndarray) -> None:
        """Fills a contiguous [T, ...] array for each of `store.fields`, from frame `start` on."""
        count = len(arrays[0])
        given = [(x.dtype, x.shape) for x in arrays]
        # Either mistake would otherwise be reported as a damaged shard.
        if given != [(x.dtype, (count, *x.shape)) for x in self.store.fields]:
            raise ValueError(f"Buffers {given} do not fit frames of {self.store.fields}")
        if not 0 <= start < start + count <= self.frames[video]:
            raise IndexError(f"{self.names[video]} has no frames {start} to {start + count - 1}")
        self._read(next(iter(self.store.layout)), video, start, *arrays)

    def read(self, video: int) -> tuple[np.ndarray, ...]:
        """Reads a whole video: int8 codes [T, N, C] and float32 scales [T, C], or its frames."""
        arrays = tuple(np.empty((self.frames[video], *x.shape), x.dtype) for x in self.store.fields)
        self.read_into(video, 0, *arrays)
        return arrays

    def read_pooled(self, video: int) -> np.ndarray:
        """Reads a video's CLS tokens and mean patches before any projection, float32 [2, T, F]."""
        shape = (2, self.frames[video], self.store.manifest["backbone_channels"])
        pooled = np.empty(shape, np.float32)
        self._read("pooled", video, 0, *pooled)
        return pooled

    def path(self, shard: str, part: str) -> Path:
        return self.store.folder / f"{self.source}/{SHARDS}/{shard}.{part}"

    def check_sizes(self) -> None:
        """Raises a UserError for a missing or cut shard now, rather than hours into a run."""
        record_bytes = {part: batch.count_bytes(x) for part, x in self.store.layout.items()}
        ends = self.rows + self.frames
        order = np.argsort(ends)  # A shard's largest end comes last, so the dict keeps that one.
        shard_rows = dict(zip(self.shards[order], ends[order], strict=True))
        for shard, rows in shard_rows.items():
            for part, size in record_bytes.items():
                path = self.path(shard, part)
                if not path.exists() or path.stat().st_size < rows * (size + shards.CHECKSUM_BYTES):
                    cause = "cut short" if path.exists() else "missing"
                    cure = f"Run {shards.EXTRACT}, which redoes only its videos."
                    raise UserError(f"{path}: is {cause}. {cure}")

    def save(self) -> None:
        """Writes the source's index, so that `Store.table` gives this table from now on."""
        columns = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[2:]}
        write_atomically(self.store.folder / self.source / INDEX, npz_bytes(**columns), shared=True)

    def _read(self, part: str, video: int, start: int, *arrays: np.ndarray) -> None:
        path = self.path(self.shards[video], part)
        shards.read(path, self.fingerprints[video], int(self.rows[video]), start, arrays)
