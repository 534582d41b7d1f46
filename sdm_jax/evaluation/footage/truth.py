"""Reads the CSV of a video's true motion. Axes: S rows, one for each pair of frames."""

import difflib
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sdm_jax.data.tables import folded, is_missing, named, read_sheet
from sdm_jax.errors import UserError
from sdm_jax.sdm.run_readouts import ROTATIONS, TRANSLATIONS

COLUMNS = dict(camera=(*TRANSLATIONS, *ROTATIONS), object=TRANSLATIONS[:2])
MAX_FRAMES = 5_000  # One video may have at most this many frames.
_OF_A_CAMERA = re.compile("forward|yaw|pitch|roll")
_BESIDE_MOTION = ("", "video", "start_s", "end_s", "cut")  # `sdm embed` writes these too.
_NEEDED = f"the camera's columns ({', '.join(COLUMNS['camera'])}) or an object's (right, down)"


class Truth(NamedTuple):
    """A table of true motion.

    Attributes:
        motion: That of the "camera" [S, 6], the "object" [S, 2] or both. NaN means unknown.
        lines: The line of each row.
        empty: The lines of the rows whose cells are all empty.
    """

    motion: dict[str, np.ndarray]
    lines: list[int]
    empty: list[int]


def read_truth(path: Path) -> Truth:
    """Reads a table, and raises UserError if its columns or its numbers are in any doubt."""
    with named(path):
        sheet = read_sheet(path)
        headers = ((line, _columns(row)) for line, row in sheet.rows.items())
        top, found = next((x for x in headers if x[1]), (0, {}))
        if not found or not 0 < len(rows := sheet.below(top)) < MAX_FRAMES:
            raise UserError(f"needs 1 to {MAX_FRAMES - 1:,} rows under {_NEEDED}.")
        used = [i for indices in found.values() for i in indices]
        for line, row in rows.items():
            if any(row) and len(sheet.rows[line]) <= max(used):
                raise UserError(f"line {line}: has too few cells. Leave unknown ones empty.")
        cells = {(line, i): row[i] for line, row in rows.items() for i in used}
        numbers = sheet.numbers({at: x for at, x in cells.items() if not is_missing(x)})
    motion = {
        subject: np.array([[numbers.get((line, i), np.nan) for i in indices] for line in rows])
        for subject, indices in found.items()
    }
    return Truth(motion, list(rows), [line for line, row in rows.items() if not any(row)])


def _columns(row: list[str]) -> dict[str, list[int]]:
    """Returns the indices of each subject's columns, or nothing if the row is not a header.

    Raises:
        UserError: If a subject has only some of its columns, or one of them twice.
    """
    names = [re.sub("[ -]", "_", folded(cell)) for cell in row]
    bare = [x for x in names if not x.startswith(tuple(COLUMNS)) and x not in _BESIDE_MOTION]
    # Columns without a prefix are an object's only if nothing suggests a camera.
    like_camera = any(map(_OF_A_CAMERA.match, bare)) or len(bare) >= len(COLUMNS["camera"])
    owner = "camera" if like_camera or "object_right" in names else "object"
    if f"{owner}_right" not in names:
        names = [f"{owner}_{x}" if x in bare else x for x in names]
    found = {}
    for subject, columns in COLUMNS.items():
        wanted = [f"{subject}_{name}" for name in columns]
        if sum(map(bool, row)) < 2 or not any(
            difflib.get_close_matches(name, names, cutoff=0.9) for name in wanted
        ):
            continue
        if wrong := [x for x, name in zip(columns, wanted, strict=True) if names.count(name) != 1]:
            raise UserError(
                f"needs exactly one column each for the {subject}'s {', '.join(wrong)}, but its "
                f"header is {', '.join(filter(None, row))}. Correct that. The prefixes camera_ "
                "and object_ say whose motion a column holds."
            )
        found[subject] = [names.index(name) for name in wanted]
    return found
