"""Writes tables of videos and their predicted labels."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from sdm_jax.errors import UserError, printable
from sdm_jax.files import shown_name, write_atomically

HEADERS = (b"video,predicted", b"video,predicted,confidence")  # `sdm label` writes one of these.
_FORMULA = re.compile(r"[=@]|[+-](?![\d.]*$)")


def write(path: Path, columns: Sequence[str], rows: Iterable[Sequence[Path | str | float]]) -> None:
    """Writes a CSV in which no name or class can be taken for a spreadsheet's formula."""
    writer = csv.writer(text := io.StringIO())
    writer.writerow(columns)
    writer.writerows(map(_cell, row) for row in rows)
    write_atomically(path, text.getvalue().encode("utf-8-sig"))  # Excel needs the mark for accents.


def check_replaceable(path: Path) -> None:
    """Raises UserError if something is at `path` that `sdm label` did not write."""
    if path.is_file():
        with path.open("rb") as file:
            if file.readline(100).removeprefix(b"\xef\xbb\xbf").strip() in (b"", *HEADERS):
                return
    if path.exists():
        raise UserError(f"{path}: exists, and holds no predictions. Give --out a new file's name.")


def _cell(value: Path | str | float) -> str | float:
    if isinstance(value, Path):
        return printable(shown_name(value))
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
