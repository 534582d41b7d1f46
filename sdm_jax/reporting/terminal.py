"""Formats numbers and tables for a terminal, and shows long stages there. It needs no library."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

EVERY = 20.0  # seconds between the lines of a stage

log = logging.getLogger(__name__)


def with_si_prefix(number: float, unit: str = "") -> str:
    """Formats a number with three digits and an SI prefix, as in "12.3 GB"."""
    for prefix in ("", "k", "M", "G", "T", "P"):
        if number < 999.5 or prefix == "P":
            break
        number /= 1000
    return f"{number:.3g} {prefix}{unit}".rstrip()


def columns(rows: Sequence[Sequence[str]]) -> str:
    """Joins rows of cells into lines of text whose columns are aligned on the left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def rate(row: dict[str, Any], unit: str) -> str:
    """Formats a benchmark row's median rate, in `unit` per second, followed by its range."""
    median, low, high = map(with_si_prefix, [row[f"{unit}_per_s"], *row["spread"]])
    return f"{median} ({low} to {high})"


@contextlib.contextmanager
def stage(doing: str) -> Iterator[None]:
    """Logs `doing`, such as "Compiling the step", and repeats it with the time until it ends."""
    start, ended = time.monotonic(), threading.Event()

    def repeat() -> None:
        while not ended.wait(EVERY):
            log.info("%s (%d s so far)", doing, time.monotonic() - start)

    log.info("%s", doing)
    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
