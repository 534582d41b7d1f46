"""Keeps the folder that `sdm tag` writes, whose journals record each finished video.

Every run appends to a journal of its own, with one line of JSON for each video, so workers need no
lock and a kill loses at most one line. The tables, the gallery and the index are made from these.
"""

import base64
import contextlib
import json
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sdm_jax.data.sources.source import fingerprint
from sdm_jax.embedding import folder, index
from sdm_jax.embedding.folder import INDEX, TAGGED, Manifest, Origin
from sdm_jax.embedding.inputs import Input, Save
from sdm_jax.errors import MALFORMED, UserError
from sdm_jax.files import record_output, shown_name, write_atomically, write_once
from sdm_jax.sdm.trained import Encoder
from sdm_jax.tagging.shots import Video, rows_of

JOURNALS, PICTURES = "journals", "pictures"
CSV, JSON_LINES, GALLERY = "shots.csv", "shots.jsonl", "index.html"
OUTPUTS = CSV, JSON_LINES, GALLERY, INDEX

# A record has a video's `content`, which is its `Origin`, the `rate` and any given `cuts` with
# which it was read, its `rows` of tags, and its shots' `pictures` and `outlines`.
Record = dict[str, Any]


class Line(NamedTuple):
    """Where a record is, and enough of it to tell whether it still holds."""

    journal: Path
    offset: int
    written: float
    origin: Origin
    name: str  # the video's path as the user gave it
    key: str  # of its content, its rate and its cuts, which decide its tags
    pictures: list[str]  # their paths within the folder

    def read(self) -> Record:
        """Reads the whole record, with `name` as the video of its rows."""
        with self.journal.open("rb") as file:
            file.seek(self.offset)
            record = json.loads(file.readline())
        return record | dict(rows=[row | dict(video=self.name) for row in record["rows"]])

    def shots(self) -> Iterator[index.IndexedShot]:
        """Reads the outlines of the record's shots."""
        for number, start, end, texts in self.read()["outlines"]:
            flat = {of: np.frombuffer(base64.b64decode(x), "<f4") for of, x in texts.items()}
            outlines = {of: x.reshape(index.PARTS, -1) for of, x in flat.items()}
            yield index.IndexedShot(number, start, end, outlines)


def finished_journals(out: Path) -> set[Path]:
    return set((out / JOURNALS).glob("*.done"))


def scan(out: Path) -> dict[str, Line]:
    """Finds each video's newest whole record, by the video's absolute path."""
    model = _stamp(folder.read_manifest(out))
    lines = [line for line, record in all_records(out) if record.get("model") == model]
    return {line.origin.source: line for line in sorted(lines, key=lambda line: line.written)}


def all_records(out: Path) -> Iterator[tuple[Line, Record]]:
    """Yields every whole record in the journals, even those that later ones have replaced."""
    for path in sorted((out / JOURNALS).glob("*.jsonl")):
        offset = 0
        with path.open("rb") as file:
            for text in file:
                with contextlib.suppress(*MALFORMED):  # A kill or a full disk cut the line short.
                    x = json.loads(text)
                    origin, name = Origin(*x["content"]), x["rows"][0]["video"]
                    key = fingerprint(origin.checksum, x["rate"], x.get("cuts"))
                    pictures = list(filter(None, x["pictures"]))
                    yield Line(path, offset, x["written"], origin, name, key, pictures), x
                offset += len(text)


def _stamp(manifest: Manifest) -> str:
    """Returns a digest of a folder's model and readouts, which each of its records must bear."""
    biases = {of: dict(bias=x["bias"]) for of, x in manifest["probes"].items()}
    return fingerprint(manifest["model"], biases)


class Journal:
    """Makes a folder this model's, and records the videos of one run in it."""

    def __init__(self, out: Path, model: Encoder, manifest: Manifest, pictures: bool) -> None:
        self._out, self._encoder, self._manifest, self._pictures = out, model, manifest, pictures
        outputs = () if finished_journals(out) else OUTPUTS
        if not folder.earlier_manifest(out, TAGGED, manifest, outputs):
            for name in OUTPUTS:
                if not (out / name).exists():  # so that none that appears passes for ours
                    record_output(out / name, b"")
            write_once(out / TAGGED, json.dumps(manifest, indent=1).encode())
        if _stamp(folder.read_manifest(out)) != _stamp(manifest):
            raise UserError(
                f"{out}: holds tags from another model or readouts. Give another --out."
            )
        self._path = out / JOURNALS / f"{uuid.uuid4().hex}.jsonl"
        self._path.parent.mkdir(exist_ok=True)
        self._by_path = scan(out)
        self._by_key = {line.key: line for line in self._by_path.values()}

    def unfinished(self, video: Input, rate: float | None) -> Save | None:
        """Returns what records a video, or None if it has a record under this path or another."""
        own = self._by_path.get(video.source)
        origin = Origin.of(video.path, own.origin if own else None)
        key, name = fingerprint(origin.checksum, rate, video.cuts), shown_name(video.path)
        line = own if own and own.key == key else self._by_key.get(key)
        if not (line and origin.checksum) or self._lacks_pictures(line):
            return lambda read: self._record(read, key, content=origin, rate=rate, cuts=video.cuts)
        if (line.origin, line.name) != (origin, name):  # It was moved, copied or touched.
            self._append(line._replace(name=name).read() | dict(content=origin))
        return None

    def close(self) -> None:
        """Marks the journal as done, which tells other workers to gather it."""
        if self._path.exists():
            self._path.with_suffix(".done").touch()

    def _lacks_pictures(self, line: Line) -> bool:
        saved = line.pictures and all((self._out / name).exists() for name in line.pictures)
        return self._pictures and not saved

    def _record(self, video: Video, key: str, **about: Any) -> None:
        """Saves a video's previews, which its `key` names, and then appends its record."""
        pictures: list[str | None] = []
        for shot, preview in enumerate(map(video.previews.get, video.bounds[:-1])):
            pictures.append(name := f"{PICTURES}/{key[:2]}/{key}-{shot}.jpg" if preview else None)
            if preview and name:
                write_atomically(self._out / name, preview, shared=True)
        arrays, outlines = video.arrays | self._encoder.motions(video.arrays), []
        for *place, found in index.outlined(arrays, video.bounds, self._manifest):
            texts = {of: base64.b64encode(x.astype("<f4").data).decode() for of, x in found.items()}
            outlines.append([*place, texts])
        rows = rows_of(self._encoder, video)
        self._append(about | dict(pictures=pictures, rows=rows, outlines=outlines))

    def _append(self, record: Record) -> None:
        record = record | dict(model=_stamp(self._manifest), written=time.time())
        with self._path.open("ab") as file:
            file.write(json.dumps(record).encode() + b"\n")
