"""Reads CSV files as people and spreadsheets save them.

Its errors name the line but not the file. Wrap the calls in `named` to add that.
"""

import csv
import io
import itertools
import math
import os
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from sdm_jax.errors import UserError, named
from sdm_jax.files import is_there

MAX_BYTES = 50_000_000
# The first that fits is used, since guesses from the few accents of a short file are often wrong.
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
DELIMITERS = "\t;|,"  # The first wins a tie, since a comma may also be a decimal mark.
LARGEST = 1e30  # Numbers must fit float32.
_CURE = "Save the sheet as CSV."
_MISSING = re.compile(
    r"|n/?a|n\.a\.|nan|null|\?|[-\u2013\u2014]+|#(n/a|name\?|(div/0|value|ref|num|null)!)"
)

Rows = dict[int, list[str]]  # These are the cells by line.
Place = tuple[int, int]  # This is a cell's line and column.


class Sheet(NamedTuple):
    """The stripped cells of every line that is not blank, and the delimiter between them."""

    rows: Rows
    delimiter: str

    def below(self, line: int) -> Rows:
        """Returns the rows under the header at `line`, padded to its width, without its repeats.

        Raises:
            UserError: If a row has cells to spare, as after a comma that needed quotes.
        """
        header = self.rows[line]
        width, last = len(header), max(i for i, cell in enumerate(header) if cell)
        body = {at: row for at, row in self.rows.items() if at > line and row != header}
        ragged = len({len(row) for row in body.values() if any(row)}) > 1
        for at, row in body.items():
            halves = (x for x in itertools.pairwise(row) if x[0][-1:].isdecimal())
            split = next((f"{a},{b}" for a, b in halves if b.isdecimal()), None)
            # A spreadsheet that saves the file again pads the header too.
            spilt = any(row[last + 1 : last + 2]) and row[last + 1].isdecimal()
            if any(row[width:]) or (split and (spilt or (ragged and len(row) > width))):
                example = f", as if {split} were split in two" if split else ""
                raise UserError(
                    f"line {at}: has more cells than the header{example}. Put quotes around "
                    f"each cell that holds {self.delimiter!r}, or name the last column."
                )
        return {at: (row + [""] * width)[:width] for at, row in body.items()}

    def numbers(self, cells: Mapping[Place, str]) -> dict[Place, float]:
        """Reads cells with the one decimal mark that suits them all. 50% is 0.5.

        Raises:
            UserError: If a cell is no number, or could be either of two.
        """
        point, comma = (
            {at: x for at, cell in cells.items() if (x := _number(cell, mark)) is not None}
            for mark in ".,"
        )
        for at in sorted(cells.keys() - point.keys() - comma.keys()):
            raise UserError(f"line {at[0]}: {cells[at]!r} is not a number. Correct it.")
        if len(point) == len(comma) == len(cells):
            for at, cell in cells.items():
                if point[at] != comma[at] and ("," in cell or self.delimiter == ";"):
                    raise UserError(
                        f"line {at[0]}: {cell!r} may be {point[at]:g} or {comma[at]:g}. Save the "
                        "column with no thousands separator, and with other than three decimals."
                    )
        if len(cells) not in (len(point), len(comma)):
            a, b = (min(cells.keys() - x.keys()) for x in (point, comma))
            raise UserError(
                f"line {a[0]} has {cells[a]!r} and line {b[0]} has {cells[b]!r}. Use one decimal "
                "mark throughout."
            )
        numbers = point if len(point) == len(cells) else comma
        percents = {at[1]: at for at, cell in cells.items() if cell.endswith("%")}
        for at, cell in cells.items():
            if (other := percents.get(at[1])) and abs(numbers[at]) > 1 and cell[-1] != "%":
                raise UserError(
                    f"line {other[0]} has {cells[other]!r}, so {cell!r} on line {at[0]} may be a "
                    "percentage too. Write % in all of the column's cells, or in none."
                )
        return numbers


def read_text(path: Path) -> str:
    """Reads a text file in whichever of ENCODINGS it was saved."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"{error.strerror}. Give a file that you may read.") from error
    if len(data) > MAX_BYTES:
        raise UserError(f"is past the limit of {MAX_BYTES // 10**6} MB. Give a smaller table.")
    matches = charset_normalizer.from_bytes(data, cp_isolation=ENCODINGS, threshold=math.inf)
    decoded = min(matches, key=lambda match: ENCODINGS.index(match.encoding), default=None)
    if decoded is None or "\0" in str(decoded):
        raise UserError(f"is not text in UTF-8, UTF-16 or Windows-1252. {_CURE}")
    return str(decoded).removesuffix("\x1a")


def read_sheet(path: Path) -> Sheet:
    """Reads a CSV file with the delimiter that splits the most of its rows."""
    content = read_text(path)

    def split(delimiter: str, strict: bool = False) -> Rows:
        text = io.StringIO(content, newline="")
        reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=strict)
        rows, line = {}, 1
        try:
            for row in reader:
                rows[line], line = [cell.strip() for cell in row], reader.line_num + 1
        except csv.Error as error:
            raise UserError(f"line {line}: {error}. Check its quotes. {_CURE}") from error
        return {line: row for line, row in rows.items() if any(row) or len(row) > 1}

    delimiter = max(DELIMITERS, key=lambda x: sum(len(row) > 1 for row in split(x).values()))
    # Strictly, or an open quote would swallow the rows after it.
    return Sheet(split(delimiter, strict=True), delimiter)


def read_shots(path: Path) -> dict[str, dict[float, dict[str, str]]]:
    """Reads a table of shots, which has at least the columns `video` and `start_s`.

    Returns:
        Each row's cells by their columns, under its video's absolute path and then its start.
    """
    with named(path):
        sheet = read_sheet(path)
        top = min(sheet.rows, default=0)
        header = [folded(x) for x in sheet.rows.get(top, [])]
        if not {"video", "start_s"} <= set(header):
            raise UserError("needs the columns video and start_s, as in shots.csv. Add them.")
        rows = {
            at: dict(zip(header, x, strict=True)) for at, x in sheet.below(top).items() if any(x)
        }
        starts = sheet.numbers({(at, 0): row["start_s"] for at, row in rows.items()})
        shots: dict[str, dict[float, dict[str, str]]] = {}
        for (at, _), start in sorted(starts.items(), key=lambda item: item[1]):
            if not ((video := rows[at]["video"]) and is_there(video)):
                raise UserError(f"line {at}: there is no {video!r}. Give paths from this folder.")
            shots.setdefault(os.path.realpath(video), {})[start] = rows[at]
    return shots


def folded(text: str) -> str:
    """Returns a form that is the same for texts that differ only in case, spacing or encoding."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def is_missing(cell: str) -> bool:
    """Whether a cell is empty, or holds a spreadsheet's error or a usual mark for no value."""
    return bool(_MISSING.fullmatch(folded(cell)))


def is_number(cell: str) -> bool:
    """Whether a cell is a number with either decimal mark."""
    return any(_number(cell, mark) is not None for mark in ".,")


def _number(cell: str, mark: str) -> float | None:
    """Returns the cell's value if `mark` is the decimal mark, or None if it then has none."""
    text = cell.replace("\N{MINUS SIGN}", "-").removesuffix("%").strip()
    separator = r"[.,\s'\u2019]".replace(mark, "")  # of thousands
    whole = rf"\d*|[1-9]\d{{0,2}}({separator}\d{{3}})+"
    if not re.fullmatch(rf"[+-]?(?=[{mark}]?\d)({whole})([{mark}]\d*)?([eE][+-]?\d+)?", text):
        return None
    number = float(re.sub(separator, "", text).replace(",", ".")) / (100 if "%" in cell else 1)
    return number if abs(number) < LARGEST else None
