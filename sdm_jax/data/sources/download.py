"""Finds and reads a public dataset's files in the folder that it was downloaded to."""

import dataclasses
import itertools
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from sdm_jax.data.sources import folder
from sdm_jax.data.sources.source import Video, fingerprint, fingerprint_files
from sdm_jax.errors import AbsentError, UserError
from sdm_jax.video import images
from sdm_jax.video.reading import MAX_GAP, pick_by_time
from sdm_jax.video.sizes import Size

log = logging.getLogger(__name__)


TEST_FRACTION = 0.3  # of a dataset that has no test split with annotations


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

    def frames(fps: float, size: Size) -> NoReturn:
        raise UserError(message)

    return Video(name, fingerprint(name, "unreadable"), frames, held_out=held_out)


@dataclasses.dataclass(frozen=True)
class Footage:
    """A video that is kept as numbered images. The numbers give the times, so gaps are kept."""

    files: Mapping[int, Path]  # The keys are the images' numbers, in rising order.
    rate: float  # The numbers rise by this much each second.

    def pick(self, fps: float) -> list[int]:
        """Returns the number of the image that each frame at `fps` shows."""
        for earlier, later in itertools.pairwise(self.files):
            if later - earlier > MAX_GAP * self.rate:
                raise UserError(
                    f"{self.files[later]}: its number puts it over {MAX_GAP} s after the image "
                    "before. Remove it, or restore the dataset's own names."
                )
        first = min(self.files)
        timed = (((n - first) / self.rate, n) for n in self.files)
        return list(pick_by_time(timed, fps))

    def frames(self, fps: float, size: Size) -> Iterator[np.ndarray]:
        """Yields the frames at `fps`, each uint8 [H, W, 3]."""
        for n in self.pick(fps):
            yield np.array(images.resize_image(images.read_image(self.files[n]), size))

    def video(self, name: str, held_out: bool) -> Video:
        key = fingerprint_files(list(self.files.values()), list(self.files), self.rate)
        return Video(name, key, self.frames, held_out=held_out)


def numbered_images(folder: Path) -> dict[int, Path]:
    """Returns a folder's images by their numbers, in rising order. There is at least one."""
    files: dict[int, Path] = {}
    for path in images.list_images(folder) if folder.is_dir() else ():
        if (n := image_number(path.stem)) is None or n in files:
            raise UserError(f"{path}: has no frame number of its own. Remove it.")
        files[n] = path
    if not files:
        raise UserError(f"{folder}: is missing or holds no images. Fetch it again.")
    return dict(sorted(files.items()))


def image_number(stem: str) -> int | None:
    """Returns the number that a file's stem ends in, or None unless that is its only number."""
    match = re.fullmatch(r"\D*(\d+)", stem)
    return int(match[1]) if match else None


def in_test(name: str) -> bool:
    """Returns whether a video is in the test split.

    This depends on its name alone, so that no video changes split when others come or go.
    """
    return int(fingerprint(name), 16) < TEST_FRACTION * 2**64
