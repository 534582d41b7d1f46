"""Exceptions that reach a user as a message instead of a traceback."""

import contextlib
import re
import zipfile
import zlib
from collections.abc import Iterator
from tokenize import TokenError

ANY_COMMAND = "Stop other programs that use it, or choose a smaller batch, model or image size."
# What the reader of a parsed file raises when a field is missing, or has another type.
MALFORMED = (AttributeError, LookupError, TypeError, ValueError)
# zipfile and NumPy raise one of these for a damaged array, depending on which bytes are wrong.
_BAD_ARRAY = (EOFError, RuntimeError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error)
UNREADABLE = (OSError, *MALFORMED, *_BAD_ARRAY)
# Control characters, line separators, overrides of the writing direction, and undecodable bytes.
# Other odd spaces and joiners are part of ordinary names, such as macOS's screen recordings.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class UserError(ValueError):
    """A mistake that the user can fix. Its text names the file or key, the cause and the fix."""


class AbsentError(UserError):
    """A dataset is not there. The text gives the key or command, and the layout expected."""


class NewerFormatError(UserError):
    """A later release wrote this file. It is not damaged, so nothing should replace it."""


def check_format(path: object, found: int, known: int) -> None:
    """Raises NewerFormatError if a file's format version is above the last that we can read."""
    if found > known:
        raise NewerFormatError(
            f"{path}: format {found} is newer than the {known} that this version reads. "
            "Upgrade sdm-jax."
        )


@contextlib.contextmanager
def named_damage(message: str, *others: type[Exception]) -> Iterator[None]:
    """Turns a failure to read or parse a file into a UserError, and lets a UserError through.

    Args:
        message: Names the file, and says how to replace it.
        others: What the file's library raises, beyond the errors in UNREADABLE.
    """
    damage: tuple[type[Exception], ...] = (*UNREADABLE, *others)
    try:
        yield
    except UserError:
        raise
    except damage as error:
        raise UserError(message) from error


def first_line(error: BaseException) -> str:
    """Returns the start of a library's error message, to quote in one of ours."""
    return str(error).partition("\n")[0][:200]


def printable(text: str) -> str:
    """Escapes line ends and bytes that are not UTF-8, so that a file's name prints on one line."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


@contextlib.contextmanager
def named_exhaustion(advice: str = ANY_COMMAND) -> Iterator[None]:
    """Turns a device's lack of memory into a UserError that ends with `advice`.

    JAX reports it as a RuntimeError or, from a compiled call, as a plain ValueError.
    """
    try:
        yield
    except UserError:  # One may quote TensorStore, which has the same status for a full disk.
        raise
    except (RuntimeError, ValueError) as error:
        if not any(x in str(error) for x in ("RESOURCE_EXHAUSTED", "CUDA out of memory")):
            raise
        raise UserError(f"A device is out of memory ({first_line(error)}). {advice}") from error


@contextlib.contextmanager
def named(culprit: object) -> Iterator[None]:
    """Starts the message of any UserError with what caused it, such as a path or "Clip 3"."""
    try:
        yield
    except UserError as error:
        raise UserError(printable(f"{culprit}: {error}")) from error
