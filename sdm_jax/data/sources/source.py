"""Defines the interface through which the store reads a collection of videos."""

import abc
import dataclasses
import json
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash
from ml_collections import ConfigDict
from tqdm import tqdm

from sdm_jax.errors import printable
from sdm_jax.labels import Label
from sdm_jax.video.sizes import Size

if TYPE_CHECKING:
    from sdm_jax.backbones.backbone import Backbone
    from sdm_jax.scenes.streaming import Streamed
    from sdm_jax.video.looks import Looks

_SAMPLE_BYTES = 1 << 16
NAMED = 5  # A line of `Notes` lists at most this many names.

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Video:
    """One video of a source. Nothing is decoded until `frames` is called."""

    name: str  # It is unique within its source.
    fingerprint: str  # It comes from `fingerprint`. Equal fingerprints promise equal frames.
    # `frames(fps, size)` yields uint8 [H, W, 3] frames, or raises UserError if it cannot.
    frames: Callable[[float, Size], Iterator[np.ndarray]]
    label: Label = Label.UNLABELLED
    held_out: bool | None = None  # It is None if the source has no split of its own.
    # `marked(fps, size)` yields the same frames, each with the time of a cut before it, or None.
    marked: Callable[[float, Size], Iterable[tuple[np.ndarray, float | None]]] | None = None
    # A video that comes as features yields each frame's patches [N, C] and CLS token [C] instead.
    features: Callable[[], Iterator[tuple[np.ndarray, np.ndarray]]] | None = None
    # Where videos may be copies of each other, `looks()` gives the thumbnails that show it.
    looks: "Callable[[], Looks] | None" = None


class Source(abc.ABC):
    """A named collection of videos. A subclass implements `videos`."""

    name: str  # This names the source in `data.mix`, and names its folder in the store.
    # The usual number of frames in a video only serves to judge whether extraction is a small job.
    typical_frames: int = 20
    marks_cuts = False  # It is True if the videos may have cuts, and so have `marked`.
    knows_motion = False  # It is True if `true_motion` is implemented.

    @property
    def stamp(self) -> str:
        """A hash that changes whenever the result of `videos` would.

        Training does not list the videos of a source whose stamp is already in the store, so a
        source that is slow to list overrides this.
        """
        return fingerprint([(video.name, video.fingerprint) for video in self.videos()])

    @abc.abstractmethod
    def videos(self) -> list[Video]:
        """Lists all the videos, or raises UserError if there are none."""

    def expected_frames(self, fps: float) -> float:
        """Estimates how many frames all the videos have at this rate, without decoding any."""
        return len(self.videos()) * self.typical_frames

    def streamed(self, config: ConfigDict) -> "Streamed":
        """Returns the endless form of a source in `shares.STREAMED`."""
        raise NotImplementedError(self.name)

    def find(self, names: Collection[str]) -> list[Video]:
        """Returns the videos with these names. A source that is slow to list overrides this."""
        return [video for video in self.videos() if video.name in names]

    def true_motion(self, name: str) -> np.ndarray | None:
        """Returns the camera's and the object's motion in a video, [T - 1, 9], if it is known."""
        return None

    def check(self, backbone: "Backbone | None") -> None:  # noqa: B027
        """Raises a UserError if the source holds features, and they are not this backbone's."""

    def provide(self, videos: Collection[Video] | None = None) -> None:  # noqa: B027
        """Makes these videos readable, or raises AbsentError. Most sources have nothing to do.

        Without `videos`, it only checks, quickly, that it could do so for all.
        """


def clip_name(split: str, index: int) -> str:
    """Returns the name of a rendered video, such as "train/0000012"."""
    return f"{split}/{index:07d}"


def unassign_if_none_held_out(videos: list[Video]) -> list[Video]:
    """Sets `held_out` to None on all videos if none is held out, so the store picks a split."""
    if any(video.held_out for video in videos):
        return videos
    return [dataclasses.replace(video, held_out=None) for video in videos]


def fingerprint(*facts: Any) -> str:
    """Hashes anything that JSON can hold to 64 bits, in hexadecimal."""
    return xxhash.xxh3_64_hexdigest(json.dumps(facts).encode())


def fingerprint_files(files: Sequence[Path], *facts: Any) -> str:
    """Hashes the sizes of all the files, a sample of their bytes, and any further `facts`.

    Renaming or copying the files does not change the result.
    """
    try:
        sampled = {files[i]: None for i in (0, len(files) // 2, -1)}
        sizes = [file.stat().st_size for file in files]
        return fingerprint(sizes, [_sample(file) for file in sampled], *facts)
    except OSError:  # Reading its frames fails too, and that error gives the cause.
        return fingerprint(str(files[0]), "unreadable")


def _sample(path: Path) -> str:
    """Hashes the start, the middle and the end of a file."""
    state, last = xxhash.xxh3_64(), max(path.stat().st_size - _SAMPLE_BYTES, 0)
    with path.open("rb") as file:
        for start in sorted({0, last // 2, last}):
            file.seek(start)
            state.update(file.read(_SAMPLE_BYTES))
    return state.hexdigest()


@dataclasses.dataclass
class Listed(Source):
    """A list of videos as a source, for datasets that are only probed."""

    name: str
    listing: list[Video]

    @property
    def stamp(self) -> str:
        return fingerprint([(v.name, v.fingerprint, v.held_out) for v in self.listing])

    def videos(self) -> list[Video]:
        return self.listing


class Notes:
    """Collects the names of the videos that were left out, grouped by cause."""

    def __init__(self, dataset: str) -> None:
        self._dataset = dataset
        self._names: dict[str, dict[str, None]] = {}

    def add(self, cause: str, name: str) -> None:
        self._names.setdefault(cause, {})[name] = None

    def lines(self) -> list[str]:
        """Returns a line for each cause, with the count and the first few names."""
        lines = []
        for cause, names in self._names.items():
            listed = ", ".join(list(names)[:NAMED])
            more = ", ..." if len(names) > NAMED else ""
            lines.append(f"{self._dataset}: {cause} ({len(names):,}): {listed}{more}")
        return lines

    def warn(self) -> None:
        """Logs each of `lines` as a warning."""
        for line in self.lines():
            log.warning("%s", printable(line))


def in_threads(
    function: Callable[[Any], Any], items: Collection[Any], title: str = ""
) -> list[Any]:
    """Applies a function to each video's item. With a title, slow work shows its progress."""
    with ThreadPoolExecutor() as pool:
        results = pool.map(function, items)
        return list(tqdm(results, title, len(items), unit="video", delay=2, disable=not title))
