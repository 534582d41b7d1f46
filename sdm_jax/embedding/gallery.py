"""Gathers a tagged folder's journals into its tables, its index, and a gallery for a browser."""

import collections
import contextlib
import csv
import io
import json
import os
import re
import urllib.parse
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from sdm_jax.data.sources.source import Notes
from sdm_jax.embedding import index, journals
from sdm_jax.embedding.folder import INDEX
from sdm_jax.embedding.journals import GALLERY, PICTURES, Line, Record
from sdm_jax.errors import MALFORMED, printable
from sdm_jax.files import check_unedited, is_there, write_output
from sdm_jax.tagging.shots import COLUMNS, KEPT_FRAMES
from sdm_jax.tagging.tags import MOVES, STATIC
from sdm_jax.video.cuts import Picture

CELL = (256, 144)  # pixels, for each frame of a strip
TEMPLATE = Path(__file__).with_name("gallery.html")
FIELDS = (
    *("shot", "start_s", "end_s", "camera", "objects", "moves", "steadiness", "tracking"),
    *("camera_speed", "object_speed", "shake", "confidence"),
)


def check_replaceable(folder: Path) -> None:
    """Raises UserError if one of a tagged folder's outputs is not as it was written."""

    def recorded(rows: Iterable[Mapping[str, Any]]) -> bool:
        """Whether a table from before there were receipts holds only the journals' rows."""
        known = (row for _, record in journals.all_records(folder) for row in record["rows"])
        with contextlib.suppress(*MALFORMED, csv.Error):
            return set(map(_cells, rows)) <= set(map(_cells, known))
        return False

    def lines(data: bytes) -> io.StringIO:
        return io.StringIO(data.decode(errors="replace"))

    check_unedited(folder / journals.CSV, lambda x: recorded(csv.DictReader(lines(x))))
    check_unedited(folder / journals.JSON_LINES, lambda x: recorded(map(json.loads, lines(x))))
    for name in (journals.GALLERY, INDEX):
        check_unedited(folder / name, lambda _: True)


def gather(folder: Path) -> tuple[int, int]:
    """Writes every output from all workers' journals, and counts their videos and shots."""
    finished = None
    drawn = {name for line, _ in journals.all_records(folder) for name in line.pictures}
    # If another worker finishes meanwhile, these outputs may have replaced its more complete ones.
    while finished != (finished := journals.finished_journals(folder)):
        lines = _current_lines(folder)
        shots = _write_tables(folder, lines)
        write_page(folder, (line.read() for line in lines))
        outlines = ((line.origin, line.shots()) for line in lines)
        write_output(folder / INDEX, index.encode(outlines))
    for name in drawn.difference(*(line.pictures for line in lines)):
        if re.fullmatch(rf"{PICTURES}/\w*/\w*-\d+\.jpg", name):
            (folder / name).unlink(missing_ok=True)
    return len(lines), shots


def _cells(row: Mapping[str, Any]) -> tuple[tuple[str, str], ...]:
    """Returns a row as text, without the video's name, which can change."""
    return tuple((key, "" if x is None else str(x)) for key, x in row.items() if key != "video")


def _current_lines(folder: Path) -> list[Line]:
    """Returns the record of each video that is still as it was tagged, in the order of names."""
    lines, notes = [], Notes(str(folder))
    for line in journals.scan(folder).values():
        if line.origin.has_changed():
            notes.add("videos left out because they have changed since they were tagged", line.name)
        elif not is_there(line.origin.source):
            notes.add("videos left out because they are gone", line.name)
        else:
            lines.append(line)
    notes.warn()
    # Runs from different folders can give two videos one relative name.
    uses = collections.Counter(line.name for line in lines)
    lines = [x._replace(name=x.origin.source) if uses[x.name] > 1 else x for x in lines]
    return sorted(lines, key=lambda line: (line.name, line.origin.source))


def _write_tables(folder: Path, lines: Sequence[Line]) -> int:
    table, json_lines = io.StringIO(), io.StringIO()
    # Records of an earlier release lack some columns.
    known = {key for line in lines for key in line.read()["rows"][0]}
    columns = [x for x in COLUMNS if x in known or not lines]
    writer = csv.DictWriter(table, columns, lineterminator="\n")
    writer.writeheader()
    shots = 0
    for line in lines:
        for row in line.read()["rows"]:
            writer.writerow(row | dict(video=printable(row["video"])))
            print(json.dumps(row), file=json_lines)
            shots += 1
    write_output(folder / journals.CSV, table.getvalue().encode())
    write_output(folder / journals.JSON_LINES, json_lines.getvalue().encode())
    return shots


def preview(pictures: Sequence[Picture]) -> bytes:
    """Returns a JPEG of KEPT_FRAMES of a shot's pictures, side by side."""
    width, height = CELL
    strip = Image.new("RGB", (KEPT_FRAMES * width, height))
    for cell, t in enumerate(np.linspace(0, len(pictures) - 1, KEPT_FRAMES).round().astype(int)):
        sides = np.array(pictures[t].shape[::-1])
        across, down = (sides * (CELL / sides).min()).round().clip(1).astype(int).tolist()
        image = Image.fromarray(pictures[t].frame).resize((across, down), Image.Resampling.BILINEAR)
        strip.paste(image, (cell * width + (width - across) // 2, (height - down) // 2))
    strip.save(buffer := io.BytesIO(), "JPEG", quality=70)
    return buffer.getvalue()


def write_page(folder: Path, records: Iterable[Record]) -> None:
    """Writes the page. Its script draws only the shots that are scrolled to."""
    videos: list[list[str]] = []
    shots = []
    for record in records:
        # The link is relative, so that the folder and its videos can be moved together.
        path = os.path.relpath(record["content"][0], folder.resolve())
        link = "./" + urllib.parse.quote(os.fsencode(path))
        for row in record["rows"]:
            picture = record["pictures"][row["shot"]] if record["pictures"] else None
            shots.append([len(videos), picture, *(row.get(field) for field in FIELDS)])
        videos.append([printable(record["rows"][0]["video"]), link])
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    page = environment.from_string(TEMPLATE.read_text("utf-8")).render(
        name=printable(folder.resolve().name),
        moves=[STATIC, *MOVES],
        frames=KEPT_FRAMES,
        data=dict(fields=["video", "picture", *FIELDS], videos=videos, shots=shots),
    )
    write_output(folder / GALLERY, page.encode())
