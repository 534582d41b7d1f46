"""Warns about files that were read only in part, and reports those that could not be read."""

import contextlib
import contextvars
import logging
import os
from collections.abc import Iterator

from sdm_jax.errors import UserError, first_line, printable

ASSUMED_FPS = 25  # FFmpeg assumes the same rate for a file that states none.
_is_silent = contextvars.ContextVar("is_silent", default=False)


class Notices:
    """Logs at most one warning about a file's cuts and joins, however many it has."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path, self._told = path, False

    def damaged(self, seconds: float) -> None:
        where = f"after {seconds:.2f} s" if seconds else "at its start"
        self._once(f"is cut short or damaged {where}. What decodes is kept.")

    def damaged_picture(self, count: int) -> None:
        self._once(f"is cut short or damaged after {count} pictures. What decodes is kept.")

    def joined(self, seconds: float) -> None:
        self._once(
            f"its clock or stream changes at {seconds:.2f} s, as in joined recordings. "
            "The parts are read one after the other."
        )

    def rate_assumed(self) -> None:
        self._warn(
            f"states no frame rate, so {ASSUMED_FPS} frames a second are assumed. "
            "Give source_fps (or --source-fps), the rate at which it was recorded."
        )

    def _once(self, text: str) -> None:
        if not self._told:
            self._warn(text)
        self._told = True

    def _warn(self, text: str) -> None:
        if not _is_silent.get():
            logging.getLogger(__name__).warning("%s", printable(f"{self._path}: {text}"))


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Drops this thread's warnings, during a first look at a file that will then be read."""
    token = _is_silent.set(True)
    try:
        yield
    finally:
        _is_silent.reset(token)


@contextlib.contextmanager
def as_user_error(path: str | os.PathLike[str], kind: str) -> Iterator[None]:
    """Turns any exception into a UserError that names `path` and the `kind` of file expected.

    It catches everything, since decoders raise all kinds of exceptions on odd files.
    """
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = printable(first_line(error)) or type(error).__name__
        raise UserError(
            f"{path}: cannot be read as {kind} ({cause}). Replace or remove it."
        ) from error
