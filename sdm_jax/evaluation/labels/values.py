"""Reads a column of labels as classes or as numbers."""

import collections
import re
from collections.abc import Mapping

from sdm_jax.errors import UserError
from sdm_jax.evaluation.labels.names import folded

MOST_CODES = 10  # Whole numbers with at most this many different values are taken for classes.
LARGEST = 1e30  # The fit computes in float32.
# Among numbers, these stand for a missing one. Among classes, they are names like any other.
MISSING = ("na", "n/a", "nan", "null", "none", "-", "?", "#n/a")


def read_values(
    cells: Mapping[int, str], kind: str | None, delimiter: str
) -> tuple[dict[int, float], list[str]]:
    """Returns each label as a number or a class's index, and the classes' names if there are any.

    Args:
        cells: The labels as they were written, by line. None is empty.
        kind: "classes" or "numbers", or None to tell from the labels.
        delimiter: The table's delimiter. A semicolon suggests that decimals may follow a comma.
    """
    present = {line: x for line, x in cells.items() if folded(x) not in MISSING}
    words = [line for line, x in present.items() if _number(x, ".") is _number(x, ",") is None]
    if kind == "classes" or (not kind and 2 * len(words) >= len(present)):
        return _classes(cells)
    if words:
        raise UserError(
            f"line {words[0]}: {cells[words[0]]!r} is not a number. Correct it, or give "
            "--kind classes."
        )
    numbers = _numbers(present, delimiter)
    distinct = set(numbers.values())
    if not kind and len(distinct) <= MOST_CODES and all(x.is_integer() for x in distinct):
        return _classes({line: str(int(x)) for line, x in numbers.items()})
    return numbers, []


def _classes(cells: Mapping[int, str]) -> tuple[dict[int, float], list[str]]:
    """Joins spellings that differ only in case or spacing, under the most common of them."""
    spellings: dict[str, str] = {}
    for cell, _ in collections.Counter(cells.values()).most_common():
        spellings.setdefault(folded(cell), " ".join(cell.split()))
    indices = {key: i for i, key in enumerate(sorted(spellings))}
    return {line: indices[folded(x)] for line, x in cells.items()}, [spellings[x] for x in indices]


def _numbers(cells: Mapping[int, str], delimiter: str) -> dict[int, float]:
    """Reads all the cells with the one decimal mark that suits them all."""
    point, comma = (
        {line: number for line, x in cells.items() if (number := _number(x, mark)) is not None}
        for mark in ".,"
    )
    if len(point) == len(comma) == len(cells):
        for line, cell in cells.items():
            if point[line] != comma[line] and ("," in cell or delimiter == ";"):
                raise UserError(
                    f"line {line}: {cell!r} may be {point[line]:g} or {comma[line]:g}. Save the "
                    "column with no thousands separator, and with other than three decimals."
                )
    for numbers in (point, comma):
        if len(numbers) == len(cells):
            return numbers
    a, b = (min(cells.keys() - x.keys()) for x in (point, comma))
    raise UserError(
        f"line {a} has {cells[a]!r} and line {b} has {cells[b]!r}. Use one decimal mark throughout."
    )


def _number(cell: str, mark: str) -> float | None:
    """Returns the cell's value if `mark` is the decimal mark, or None if it then has none."""
    text = cell.replace("\N{MINUS SIGN}", "-").removesuffix("%").strip()
    separator = r"[.,\s'\u2019]".replace(mark, "")  # of thousands
    whole = rf"\d*|[1-9]\d{{0,2}}({separator}\d{{3}})+"
    if not re.fullmatch(rf"[+-]?(?=[{mark}]?\d)({whole})([{mark}]\d*)?([eE][+-]?\d+)?", text):
        return None
    number = float(re.sub(separator, "", text).replace(",", "."))
    return number if abs(number) < LARGEST else None
