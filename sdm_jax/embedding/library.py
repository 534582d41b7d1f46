"""Keeps the folder that `sdm tag` writes: its manifest, and the journals of finished videos.

Every run appends to a journal of its own, with one line of JSON for each video, so workers need no
lock and a kill loses at most one line. The tables, the gallery and the index are made from these.
"""

import contextlib
import json
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from sdm_jax.data.sources.source import fingerprint
from sdm_jax.embedding.folder import check_dtype
from sdm_jax.embedding.index import INDEX, IndexedVideo
from sdm_jax.errors import MALFORMED, UserError, check_format, named_damage
from sdm_jax.files import record_output, write_once

FORMAT_VERSION = 2
MANIFEST, JOURNALS = "tagging.json", "journals"
CSV, JSON_LINES, GALLERY = "shots.csv", "shots.jsonl", "index.html"
OUTPUTS = CSV, JSON_LINES, GALLERY, INDEX

Record = dict[str, Any]  # what `records.record_of` returns


class Line(NamedTuple):
    """Where a video's newest record is, and enough of it to tell whether it still holds."""

    journal: Path
    offset: int
    written: float
    video: IndexedVideo
    name: str  # the video's path as the user gave it
    rate: float | None  # at which it was read, if it states none
    cuts: list[float] | None  # that the user gave
    pictures: list[str]  # their paths within the folder

    def read(self) -> Record:
        """Reads the whole record, with `name` as the video of its rows."""
        with self.journal.open("rb") as file:
            file.seek(self.offset)
            record = json.loads(file.readline())
        return record | dict(rows=[row | dict(video=self.name) for row in record["rows"]])


def read_manifest(folder: Path) -> dict[str, Any]:
    """Reads the tagging.json of a folder, which says what model it is for."""
    path = folder / MANIFEST
    with named_damage(f"{path}: is damaged. Delete it, and run `sdm tag` again."):
        manifest = json.loads(path.read_bytes())
        check_format(path, manifest["format"], FORMAT_VERSION)
        return {key: manifest[key] for key in ("model", "probes", "matching", "model_path")}


def claim(folder: Path, manifest: dict[str, Any]) -> None:
    """Makes a folder this model's, and refuses one that holds anything that tagging would spoil."""
    if not (folder / MANIFEST).exists():
        taken = [name for name in (*OUTPUTS, "embedding.json") if (folder / name).exists()]
        if taken and not finished_journals(folder):
            raise UserError(f"{folder}: has a {taken[0]} that is not ours. Give another --out.")
        for name in set(OUTPUTS).difference(taken):  # so that none that appears passes for ours
            record_output(folder / name, b"")
        content = json.dumps(dict(format=FORMAT_VERSION, **manifest), indent=1)
        write_once(folder / MANIFEST, content.encode())
    found = read_manifest(folder)
    if (found["model"], found["probes"]) != (manifest["model"], manifest["probes"]):
        raise UserError(f"{folder}: holds tags from another model or readouts. Give another --out.")
    check_dtype(folder, found, manifest)


@contextlib.contextmanager
def journal(folder: Path) -> Iterator[Callable[[Record], None]]:
    """Yields a function that appends a record. A marker beside the journal says that it is done."""
    path = folder / JOURNALS / f"{uuid.uuid4().hex}.jsonl"
    path.parent.mkdir(exist_ok=True)
    model = _stamp(folder)

    def append(record: Record) -> None:
        with path.open("ab") as file:
            file.write(json.dumps(record | dict(model=model, written=time.time())).encode() + b"\n")

    yield append
    if path.exists():
        path.with_suffix(".done").touch()


def finished_journals(folder: Path) -> set[Path]:
    return set((folder / JOURNALS).glob("*.done"))


def scan(folder: Path) -> dict[str, Line]:
    """Finds each video's newest whole record, by the video's absolute path."""
    model = _stamp(folder)
    lines = [line for line, record in all_records(folder) if record.get("model") == model]
    return {line.video.source: line for line in sorted(lines, key=lambda line: line.written)}


def all_records(folder: Path) -> Iterator[tuple[Line, Record]]:
    """Yields every whole record in the journals, even those that later ones have replaced."""
    for path in sorted((folder / JOURNALS).glob("*.jsonl")):
        offset = 0
        with path.open("rb") as file:
            for text in file:
                with contextlib.suppress(*MALFORMED):  # A kill or a full disk cut the line short.
                    yield _line(path, offset, record := json.loads(text)), record
                offset += len(text)


def _stamp(folder: Path) -> str:
    """Returns a digest of the folder's model and readouts, which each of its records must bear."""
    manifest = read_manifest(folder)
    return fingerprint(manifest["model"], manifest["probes"])


def _line(path: Path, offset: int, record: Record) -> Line:
    video, name = IndexedVideo(*record["content"]), record["rows"][0]["video"]
    pictures = [name for name in record["pictures"] if name]
    return Line(
        path, offset, record["written"], video, name, record["rate"], record.get("cuts"), pictures
    )
