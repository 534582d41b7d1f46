"""Finds the videos of a command line, and reads those whose outputs are missing or outdated."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from sdm_jax.data.sources.folder import VIDEO_SUFFIXES, find_videos, walk
from sdm_jax.data.tables import read_shots, read_text
from sdm_jax.errors import UserError, named, printable
from sdm_jax.reporting import terminal
from sdm_jax.tagging.shots import Model, Video, read_videos
from sdm_jax.video.images import IMAGE_SUFFIXES
from sdm_jax.video.reading import applied_rate

SOUND_SUFFIXES = (".aac", ".aif", ".aiff", ".flac", ".m4a", ".mp3", ".ogg", ".opus", ".wav", ".wma")
NEVER_VIDEOS = (*IMAGE_SUFFIXES, ".csv", ".json", ".md", ".npz", ".srt", ".txt")


Save = Callable[[Video], None]  # writes the outputs of a video that was read

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Input:
    path: Path  # as the user gave it, or under the folder that they gave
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
    shots = read_shots(cuts) if cuts else {}
    empty, starts = 0, {video: [x for x in own if x > 0] for video, own in shots.items()}
    with terminal.stage("Listing the videos"):
        for path in [*given, *(_read_list(listed) if listed else ())]:
            is_folder = os.path.isdir(path)  # noqa: PTH112, as `Path.is_dir` raises on some paths.
            videos = list(_under(path)) if is_folder else [Input(path, Path(path.stem))]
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


def _under(root: Path) -> Iterator[Input]:
    found = list(find_videos(root))
    taken = {file for _, files in found for file in files}
    walked = (folder / name for folder, _, names in walk(root, lambda _: None) for name in names)
    others = [path for path in walked if path not in taken]
    # Sound is tried, and so is named: some such files do hold pictures.
    found += [(path, [path]) for path in others if path.suffix.lower() in SOUND_SUFFIXES]
    known = {*SOUND_SUFFIXES, *NEVER_VIDEOS, *VIDEO_SUFFIXES}
    if odd := {path.suffix.lower() for path in others} - known:
        kinds = printable(", ".join(sorted(x or "no suffix" for x in odd)[:10]))
        log.info("%s: files with %s are left out. Name any that is a video.", root, kinds)
    for path, files in sorted(found):
        relative = path.relative_to(root)
        if files == [path]:
            yield Input(path, relative.with_suffix(""))
        else:
            yield Input(path, relative if relative.name else Path(root.resolve().name))


def resume(
    model: Model,
    inputs: Sequence[Input],
    unfinished: Callable[[Input, float | None], Save | None],
    source_fps: float | None,
    **reading: Any,
) -> tuple[int, int]:
    """Reads and saves the unfinished videos. Counts those that were finished, and the bad ones.

    Args:
        model: Gives the tokens.
        inputs: The videos.
        unfinished: Is given a video and, if it states no rate, the one at which it is read. It
            returns what will save the video's outputs, or None if they are there already.
        source_fps: The rate of videos that state none.
        **reading: Further arguments of `read_videos`.
    """
    pending: dict[Video, Save] = {}
    finished, failed, frames = 0, 0, itertools.count(1)
    bar = tqdm(None, "Reading", len(inputs), unit="video", mininterval=1, miniters=0)

    def todo() -> Iterator[Video]:
        nonlocal finished
        for x in inputs:
            if save := unfinished(x, applied_rate(x.path, source_fps)):
                pending[video := Video(x.path, x.cuts)] = save
                yield video
            else:
                finished += 1
                bar.update()

    def count_frame() -> None:  # so that one long video shows progress too
        bar.set_postfix_str(f"{next(frames):,} frames", refresh=False)
        bar.update(0)

    with bar:
        for video in read_videos(model, todo(), source_fps, count_frame, **reading):
            save = pending.pop(video)
            if video.error:
                failed += 1
                log.error("Skipped %s", printable(str(video.error)))
            else:
                save(video)
            bar.update()
    return finished, failed
