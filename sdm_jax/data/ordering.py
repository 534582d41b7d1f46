"""Sorts files that are named by a counter or by a time."""

import re
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path

# Three or more groups of digits, as in 2024.1.10, are a date or a time of day and not a fraction.
_DECIMAL = r"(?<!\d)(?<!\d[.,])\d+[.,]\d+(?![.,]?\d)"


def in_number_order(paths: Iterable[Path]) -> list[Path]:
    """Sorts names so that 2 is before 10, 0.25 before 0.5, and -1 before 0.

    Whether a point starts a fraction, and whether a hyphen is a sign, is judged from all the names.
    """
    stems = {path: path.stem.lower() for path in paths}
    number = rf"({_DECIMAL}|\d+)" if _have_fractions(stems.values()) else r"(\d+)"
    split = {path: re.split(number, stem) for path, stem in stems.items()}
    # These are the texts that come before a number in any name, each with its position.
    before: set[tuple[int, str]] = set()
    for pieces in split.values():
        before.update((i, pieces[i]) for i in range(0, len(pieces) - 1, 2))

    def key(path: Path) -> tuple[list[str | Decimal], str]:
        parts, values = split[path], list[str | Decimal]()
        for i in range(0, len(parts) - 1, 2):
            text, value = parts[i], Decimal(parts[i + 1].replace(",", "."))
            # The hyphen of `t-1` is a sign beside `t0`. That of `frame-1` beside `frame-2` is not.
            if text.endswith("-") and ((i, text) == (0, "-") or (i, text[:-1]) in before):
                text, value = text[:-1], value.copy_negate()
            values += [text, value]
        return [*values, parts[-1]], path.name

    return sorted(stems, key=key)


def _have_fractions(stems: Iterable[str]) -> bool:
    """Returns whether points in the names start decimal fractions.

    They do not if both 1.9 and 1.10 occur, since only a counter is written that way.
    """
    tails = {re.split("[.,]", x)[1] for stem in stems for x in re.findall(_DECIMAL, stem)}
    return not {"9", "10"} <= tails
