"""Finds a public dataset's files in the folder that it was downloaded to."""

import dataclasses
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from sdm_jax.data.sources import folder
from sdm_jax.data.sources.source import Video, fingerprint
from sdm_jax.errors import AbsentError, UserError

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Download:
    """Describes a public dataset's download, for finding it and for saying how to get it."""

    key: str  # This key of `config.data` holds its folder.
    origin: str  # This says what to download, and from where.
    layout: str  # This says which files the folder must hold.

    def root(self, setting: str) -> Path:
        """Returns the folder that the key's value names, or raises AbsentError."""
        if not setting:
            raise self.absent("is not set")
        root = Path(setting).expanduser()
        if not root.is_dir():
            raise self.absent(f"{root} is not a folder")
        return root

    def absent(self, cause: str) -> AbsentError:
        """Returns an error that gives `cause` and says how to get the dataset."""
        return AbsentError(
            f"config.data.{self.key}: {cause}. Download {self.origin}, unpack it, and give a "
            f"folder that holds, at any depth, {self.layout}."
        )

    def only(self, root: Path, what: str, found: Sequence[Path]) -> Path:
        """Returns the one path in `found`, and raises if there is none or more than one.

        Args:
            root: The folder that was searched.
            what: Describes what was looked for, in the error message.
            found: The paths that matched.
        """
        if not found:
            raise self.absent(f"{root} has no {what}")
        if len(found) > 1:
            raise UserError(
                f"config.data.{self.key}: {what} could be {found[0]} or {found[1]}. "
                "Give a folder that holds only one of them."
            )
        return found[0]


def walk(root: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Walks as `folder.walk` does, with a warning for each folder that cannot be listed."""
    return folder.walk(root, lambda x: log.warning("Skipped %s: %s", x.filename, x.strerror))


def size(path: Path) -> int | None:
    """Returns a file's size, or None if it cannot be read, which its reader will report."""
    try:
        return path.stat().st_size
    except OSError:
        return None


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Fetch it again.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}: is not JSON ({error}). Fetch it again.") from error


def unreadable(name: str, message: str, held_out: bool) -> Video:
    """Returns a video whose frames raise `message`, so that extraction reports and skips it."""

    def frames(fps: float, size: int) -> NoReturn:
        raise UserError(message)

    return Video(name, fingerprint(name, "unreadable"), frames, held_out=held_out)
