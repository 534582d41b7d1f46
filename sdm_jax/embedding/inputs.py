"""Finds the videos among the files and folders of a command line."""

import dataclasses
import logging
import os
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from tqdm import tqdm

from sdm_jax.data.sources.folder import VIDEO_SUFFIXES, find_videos, walk
from sdm_jax.data.tables import read_shots, read_text
from sdm_jax.errors import UserError, named, printable
from sdm_jax.reporting import terminal
from sdm_jax.video.images import IMAGE_SUFFIXES

SOUND_SUFFIXES = (".aac", ".aif", ".aiff", ".flac", ".m4a", ".mp3", ".ogg", ".opus", ".wav", ".wma")
NEVER_VIDEOS = (*IMAGE_SUFFIXES, ".csv", ".json", ".md", ".npz", ".srt", ".txt")


LOG_SECONDS = 15  # between the lines of a log

Item = TypeVar("Item")

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Input:
    path: Path  # as the user gave it, or under the folder that they gave
    files: list[Path]  # that hold its content: itself, or a folder's images
    stem: Path  # of its outputs, which mirror a given folder
    cuts: list[float] | None = None  # the times of its cuts, if the user gave them

    @property
    def source(self) -> str:
        return os.path.realpath(self.path)


def list_inputs(
    given: Sequence[Path], listed: Path | None = None, cuts: Path | None = None
) -> tuple[list[Input], int]:
    """Returns each video once, and how many of the given folders hold none. Those are named.

    Args:
        given: Files and folders.
        listed: A text file with more of those, one on each line.
        cuts: A table of the shots of some videos, with the columns `video` and `start_s`.
    """
    if not (given or listed):
        raise UserError("Give some videos or folders, or a file of their paths as --list.")
    found: dict[str, Input] = {}
    empty, starts = 0, _read_cuts(cuts) if cuts else {}
    with terminal.stage("Listing the videos"):
        for path in [*given, *(_read_list(listed) if listed else ())]:
            is_folder = os.path.isdir(path)  # noqa: PTH112, as `Path.is_dir` raises on some paths.
            videos = list(_under(path)) if is_folder else [Input(path, [path], Path(path.stem))]
            if not videos:
                empty += 1
                cure = "Give video files, or folders that hold them."
                log.error("Skipped %s: holds no videos. %s", printable(str(path)), cure)
            for x in videos:
                found.setdefault(x.source, dataclasses.replace(x, cuts=starts.get(x.source)))
    return list(found.values()), empty


def _read_list(path: Path) -> list[Path]:
    with named(path):
        paths = [Path(line) for line in read_text(path).splitlines() if line.strip()]
        if not paths:
            raise UserError("is empty. Put one path on each line.")
    return paths


def _read_cuts(path: Path) -> dict[str, list[float]]:
    """Returns the starts of each video's shots after its first, by its absolute path."""
    return {video: [x for x in shots if x > 0] for video, shots in read_shots(path).items()}


def _under(root: Path) -> Iterator[Input]:
    found = list(find_videos(root))
    taken = {file for _, files in found for file in files}
    walked = (folder / name for folder, _, names in walk(root, lambda _: None) for name in names)
    others = [path for path in walked if path not in taken]
    # Sound is tried, and so is named: some such files do hold pictures.
    found += [(path, [path]) for path in others if path.suffix.lower() in SOUND_SUFFIXES]
    if odd := {path.suffix.lower() for path in others} - {
        *SOUND_SUFFIXES,
        *NEVER_VIDEOS,
        *VIDEO_SUFFIXES,
    }:
        kinds = printable(", ".join(sorted(x or "no suffix" for x in odd)[:10]))
        log.info("%s: files with %s are left out. Name any that is a video.", root, kinds)
    for path, files in sorted(found):
        relative = path.relative_to(root)
        if files == [path]:
            yield Input(path, files, relative.with_suffix(""))
        else:
            yield Input(path, files, relative if relative.name else Path(root.resolve().name))


class Progress(Generic[Item]):
    """Counts the videos that are taken from it, and their frames, so one long video shows too."""

    def __init__(self, videos: Collection[Item], title: str) -> None:
        self._videos, self._title, self._taken, self._frames = videos, title, 0, 0
        self._bar = tqdm(None, title, len(videos), unit="video", miniters=0, disable=None)
        self._logged = time.monotonic()

    def __iter__(self) -> Iterator[Item]:
        for video in self._videos:
            self._taken += 1
            self._show(videos=1)
            yield video

    def add_frame(self) -> None:
        self._frames += 1
        self._show(videos=0)

    def close(self) -> None:
        self._bar.close()

    def _show(self, videos: int) -> None:
        if sys.stderr.isatty():
            self._bar.set_postfix_str(f"{self._frames:,} frames", refresh=False)
            self._bar.update(videos)
        elif time.monotonic() >= self._logged + LOG_SECONDS:
            self._logged = time.monotonic()
            frames = f", {self._frames:,} frames" if self._frames else ""
            log.info("%s: video %d of %d%s", self._title, self._taken, len(self._videos), frames)
