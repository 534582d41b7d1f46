"""Reads a video that is kept as numbered images. The numbers give the times, so gaps are kept."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from sdm_jax.data.sources.source import Video, fingerprint_files
from sdm_jax.errors import UserError
from sdm_jax.video import images
from sdm_jax.video.reading import MAX_GAP, pick_by_time


@dataclasses.dataclass(frozen=True)
class Footage:
    """A video's image files, and the rate at which their numbers count up."""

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

    def frames(self, fps: float, size: int) -> Iterator[np.ndarray]:
        """Yields the frames at `fps`, each uint8 [size, size, 3]."""
        for n in self.pick(fps):
            yield np.array(images.resize_image(images.read_image(self.files[n]), size, size))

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
