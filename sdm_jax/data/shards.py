"""Writes and reads shards, which are flat files with one checksummed record per frame.

A shard is a file for each part of a record, and a JSON sidecar that says where each video lies. The
sidecar is written last: a shard without one was never committed. Nothing here takes a lock, since
on many shared file systems a lock holds only within one host. Instead a shard is named after the
process that writes it, which tells whether it is a leftover.
"""

import collections
import contextlib
import json
import os
import re
import socket
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import psutil
import xxhash

from sdm_jax.errors import UserError
from sdm_jax.files import write_atomically

CHECKSUM_BYTES = 8
COMMIT_BYTES = 1 << 30
COMMIT_SECONDS = 30.0
EXTRACT = "`sdm extract` with the same config (for a probe's clips, `sdm probe --extract`)"

Record = Mapping[str, Sequence[np.ndarray]]  # It holds one frame's arrays for each part of a shard.

SILENT_SECONDS = 24 * 3600  # This is far longer than a pause between writes, or a clock's error.


class Place(NamedTuple):
    """Locates a video's records by their shard, their first row and their number."""

    shard: str
    row: int
    frames: int


class Writer:
    """Appends frames to new shards, and commits them between videos. Close it when you are done.

    Any number of processes may write to one folder at once.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._files: dict[str, BinaryIO] = {}
        self._videos: dict[str, tuple[int, int]] = {}
        self._first = self._rows = 0  # The unfinished video starts and ends at these rows.

    def append(self, fingerprint: str, record: Record) -> None:
        """Adds a frame to the unfinished video."""
        if not self._files:
            self._open(record)
        for part, file in self._files.items():
            fields = [array.data for array in record[part]]
            file.writelines([*fields, _checksum(fingerprint, self._rows - self._first, fields)])
        self._rows += 1

    def keep(self, fingerprint: str) -> None:
        """Finishes the current video, and commits the shard if it is large or old enough."""
        self._videos[fingerprint] = (self._first, self._rows - self._first)
        self._first = self._rows
        self._ends = {part: file.tell() for part, file in self._files.items()}
        if sum(self._ends.values()) >= COMMIT_BYTES or time.monotonic() >= self._deadline:
            self.commit()

    def drop(self) -> None:
        """Discards the frames of the unfinished video."""
        self._rows = self._first
        for part, file in self._files.items():
            file.truncate(file.seek(self._ends[part]))

    def commit(self) -> None:
        """Syncs the shard and writes its sidecar, so that its finished videos survive a crash."""
        if self._videos:
            for file in self._files.values():
                file.flush()
                os.fsync(file.fileno())
            if not _is_whole(self._sidecar, self._ends):
                raise UserError(
                    f"{self._folder}: shard {self._name} was deleted or cut while it was being "
                    f"written. Run {EXTRACT}, which redoes only its videos."
                )
            sidecar = dict(bytes=self._ends, videos=self._videos)
            write_atomically(self._sidecar, json.dumps(sidecar).encode())
        self.close()

    def close(self) -> None:
        """Closes the open shard, and deletes it unless it is committed."""
        for file in self._files.values():
            with contextlib.suppress(OSError):  # A full disk has been reported by the write.
                file.close()
            with contextlib.suppress(OSError):
                if not self._sidecar.exists():
                    Path(file.name).unlink()
        self._files, self._videos, self._first, self._rows = {}, {}, 0, 0

    def _open(self, parts: Iterable[str]) -> None:
        self._name = new_name()
        self._sidecar = self._folder / f"{self._name}.json"
        self._files = {part: (self._folder / f"{self._name}.{part}").open("xb") for part in parts}
        self._ends = dict.fromkeys(parts, 0)
        self._deadline = time.monotonic() + COMMIT_SECONDS


def read(path: Path, fingerprint: str, row: int, start: int, arrays: Sequence[np.ndarray]) -> None:
    """Reads consecutive frames of a video into arrays, and verifies their checksums.

    Args:
        path: The file of one part of a shard.
        fingerprint: The video's fingerprint, which seeds its checksums.
        row: The row of the video's first frame in the shard.
        start: The first frame to read, counted from the start of the video.
        arrays: A contiguous [T, ...] array to fill for each field of a record.

    Raises:
        UserError: If the file cannot be read or is damaged.
    """
    count = len(arrays[0])
    record_bytes = sum(array.nbytes for array in arrays) // count + CHECKSUM_BYTES
    try:
        # Opening costs microseconds, and keeps the open files down to one per reading thread.
        with path.open("rb", buffering=0) as file:
            for t in range(count):
                # A frame is still in the cache when it is checked. Smaller pieces would make the
                # threads queue for Python's lock.
                fields, stored = [array[t].data for array in arrays], bytearray(CHECKSUM_BYTES)
                os.preadv(file.fileno(), [*fields, stored], (row + start + t) * record_bytes)
                if _checksum(fingerprint, start + t, fields) != stored:
                    raise UserError(
                        f"{path}: is damaged (record {row + start + t} fails its checksum). Delete "
                        f"this file and run {EXTRACT}, which redoes only its videos."
                    )
    except OSError as error:
        raise UserError(
            f"{path}: cannot be read ({error.strerror}). If it is lost, run {EXTRACT}, "
            "which redoes only its videos."
        ) from error


def scan(folder: Path) -> dict[str, Place]:
    """Returns the places of the videos in all whole, committed shards, by fingerprint."""
    places: dict[str, Place] = {}
    for path in sorted(folder.glob("*.json")):
        places |= _committed(path)
    return places


def sweep(folder: Path) -> None:
    """Deletes the cut and uncommitted shards of writers that are gone."""
    whole = {path.stem for path in folder.glob("*.json") if _committed(path)}
    others = collections.defaultdict(list)
    for path in folder.glob("*"):
        if (name := path.name.partition(".")[0]) not in whole:
            others[name].append(path)
    for name, paths in others.items():
        with contextlib.suppress(FileNotFoundError):  # Another sweep was quicker.
            last_write = max(path.stat().st_mtime for path in paths)
            # The sidecar is read again, since the writer may have committed just before it left.
            if is_gone(name, last_write) and not _committed(folder / f"{name}.json"):
                for path in paths:
                    path.unlink()


def _committed(sidecar: Path) -> dict[str, Place]:
    """Returns a shard's videos, or none if the shard is cut or has no valid sidecar."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError):
        content = json.loads(sidecar.read_bytes())
        if _is_whole(sidecar, content["bytes"]):
            return {key: Place(sidecar.stem, *at) for key, at in content["videos"].items()}
    return {}


def _is_whole(sidecar: Path, sizes: Mapping[str, int]) -> bool:
    """Returns whether each file of a shard has at least the size that `sizes` gives it."""
    try:
        return all(sidecar.with_suffix(f".{x}").stat().st_size >= sizes[x] for x in sizes)
    except FileNotFoundError:
        return False


def _checksum(fingerprint: str, frame: int, fields: Iterable[memoryview | bytearray]) -> bytes:
    # The seed makes an intact record fail too if it is in the wrong place.
    state = xxhash.xxh3_64(seed=int(fingerprint, 16) ^ frame)
    for field in fields:
        state.update(field)
    return state.digest()


def new_name() -> str:
    """Returns a name that no other writer takes, in the form HOST-PID-RANDOM."""
    return f"{_host()}-{os.getpid()}-{uuid.uuid4().hex[:8]}"


def is_gone(name: str, last_write: float) -> bool:
    """Returns whether the process that wrote `name` has ended.

    A writer on another host counts as ended only once `last_write` is a day old.
    """
    if time.time() - last_write > SILENT_SECONDS:
        return True
    local = re.fullmatch(rf"{_host()}-(\d+)-\w+", name)
    return local is not None and not psutil.pid_exists(int(local[1]))


def _host() -> str:
    """Returns an id that is the same for processes that can see each other's process ids.

    The host name alone would not do, since containers may share one.
    """
    marks = [socket.gethostname()]
    with contextlib.suppress(OSError):  # Only Linux has these.
        marks.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        marks.append(str(Path("/proc/self/ns/pid").readlink()))
    return xxhash.xxh32_hexdigest(ascii(marks).encode())
