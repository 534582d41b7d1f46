"""Finds the videos among the files and folders of a command line."""

import dataclasses
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from sdm_jax.data.sources.folder import VIDEO_SUFFIXES, find_videos, walk
from sdm_jax.errors import printable
from sdm_jax.video.images import IMAGE_SUFFIXES

SOUND_SUFFIXES = (".aac", ".aif", ".aiff", ".flac", ".m4a", ".mp3", ".ogg", ".opus", ".wav", ".wma")
NEVER_VIDEOS = (*IMAGE_SUFFIXES, ".csv", ".json", ".md", ".npz", ".srt", ".txt")

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Input:
    path: Path  # as the user gave it, or under the folder that they gave
    files: list[Path]  # that hold its content: itself, or a folder's images
    stem: Path  # of its outputs, which mirror a given folder

    @property
    def source(self) -> str:
        return os.path.realpath(self.path)


def list_inputs(given: Sequence[Path]) -> tuple[list[Input], list[str]]:
    """Returns each video once, and a message for each given folder that holds none."""
    found: dict[str, Input] = {}
    empty = []
    for path in given:
        is_folder = os.path.isdir(path)  # noqa: PTH112, as `Path.is_dir` raises on some paths.
        videos = list(_under(path)) if is_folder else [Input(path, [path], Path(path.stem))]
        if not videos:
            empty.append(f"{path}: holds no videos. Give video files, or folders that hold them.")
        for video in videos:
            found.setdefault(video.source, video)
    return list(found.values()), empty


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
