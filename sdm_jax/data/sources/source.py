"""What the store needs to know about a collection of videos."""

import abc
import dataclasses
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from sdm_jax.data.labels import Label

_SAMPLE_BYTES = 1 << 16


@dataclasses.dataclass(frozen=True)
class Video:
    name: str  # unique within its source
    fingerprint: str  # from `fingerprint`; equal ones promise equal frames
    # From a rate and a size to uint8 [size, size, 3] frames. Raises UserError if unreadable.
    frames: Callable[[float, int], Iterator[np.ndarray]]
    label: Label = Label.UNLABELLED
    held_out: bool | None = None  # None if the source has no split of its own


class Source(abc.ABC):
    name: str  # in `data.mix`, and of its folder in the store
    typical_frames: int = 20  # per video; only used to judge whether extraction is a small job

    @property
    @abc.abstractmethod
    def stamp(self) -> str:
        """Changes when `videos` would. Training lists no source whose stamp is in the store."""

    @abc.abstractmethod
    def videos(self) -> list[Video]:
        """Raises UserError if there are none."""

    def find(self, names: Collection[str]) -> list[Video]:
        """A few of `videos`. A source that is slow to list does better."""
        return [video for video in self.videos() if video.name in names]

    def provide(self, videos: Collection[Video] | None = None) -> None:  # noqa: B027
        """Makes these videos readable, or raises AbsentError. Most sources have nothing to do.

        Without `videos`, it only checks, quickly, that it could do so for all.
        """


def clip_name(split: str, index: int) -> str:
    """Of a rendered video."""
    return f"{split}/{index:07d}"


def undecided_without_split(videos: list[Video]) -> list[Video]:
    """If a dataset came without its held-out part, the store picks one."""
    if any(video.held_out for video in videos):
        return videos
    return [dataclasses.replace(video, held_out=None) for video in videos]


def fingerprint(*facts: Any) -> str:
    """64 bits, in hexadecimal, from anything that JSON can hold."""
    return xxhash.xxh3_64_hexdigest(json.dumps(facts).encode())


def fingerprint_files(files: Sequence[Path], *facts: Any) -> str:
    """From all sizes and a sample of the bytes, so that renaming or copying changes nothing."""
    try:
        sampled = {files[i]: None for i in (0, len(files) // 2, -1)}
        sizes = [file.stat().st_size for file in files]
        return fingerprint(sizes, [_sample(file) for file in sampled], *facts)
    except OSError:  # Reading its frames fails too, and that names the cause.
        return fingerprint(str(files[0]), "unreadable")


def _sample(path: Path) -> str:
    state, last = xxhash.xxh3_64(), max(path.stat().st_size - _SAMPLE_BYTES, 0)
    with path.open("rb") as file:
        for start in sorted({0, last // 2, last}):
            file.seek(start)
            state.update(file.read(_SAMPLE_BYTES))
    return state.hexdigest()
