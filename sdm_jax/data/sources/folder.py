"""Finds the user's own video files and image folders, at any depth under one folder."""

import contextlib
import dataclasses
import functools
import logging
import os
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

import av

from sdm_jax.data.sources.source import (
    Notes,
    Source,
    Video,
    fingerprint_files,
    in_threads,
)
from sdm_jax.errors import UserError, printable
from sdm_jax.video import looks
from sdm_jax.video.containers import open_container
from sdm_jax.video.cuts import MarkedVideo
from sdm_jax.video.images import animation_kind, list_images
from sdm_jax.video.reading import applied_rate, iter_frames, stated_seconds

VIDEO_SUFFIXES = (
    *(".3g2", ".3gp", ".asf", ".avi", ".dv", ".f4v", ".flv", ".gif", ".h264", ".h265", ".hevc"),
    *(".m2ts", ".m2v", ".m4v", ".mjpeg", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf"),
    *(".ogv", ".qt", ".ts", ".vob", ".webm", ".wmv", ".y4m"),
    *(".264", ".265", ".ivf", ".m2t", ".mjpg"),
)
ANIMATED_SUFFIXES = (".apng", ".avif", ".png", ".tif", ".tiff", ".webp")  # These may be animated.
IMAGES_OPENED = 32  # In a folder with more, the rest are opened only if one of these is animated.
SAMPLED = 256  # The lengths of at most this many videos give the size of a folder.

Found = tuple[Path, list[Path]]  # This is a video's path, and the files that hold its content.

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Folder(Source):
    """The videos under a folder, as a source. Each is named by its path below `root`."""

    root: Path
    source_fps: float | None = None  # It applies to image folders and files that state no rate.
    name: str = "videos"
    # It returns those of the videos that test a probe, which are left out.
    barred: Callable[[list[Found]], set[Path]] = lambda found: set()
    marks_cuts = True

    def videos(self) -> list[Video]:
        return self._listing

    def expected_frames(self, fps: float) -> float:
        def frames(video: Video) -> float:
            path = self.root / video.name
            with contextlib.suppress(av.FFmpegError, OSError, TypeError, UserError):
                if path.is_dir():
                    return stated_seconds(path, self.source_fps) * fps
                with open_container(path) as container:
                    return container.duration / av.time_base * fps  # type: ignore[operator]
            return self.typical_frames  # A raw stream, for example, states no length.

        videos = self.videos()
        return len(videos) * statistics.fmean(map(frames, videos[:: len(videos) // SAMPLED + 1]))

    @functools.cached_property
    def _listing(self) -> list[Video]:
        cure = "Give config.data.videos a folder of video files, or of image folders."
        if not self.root.is_dir():
            raise UserError(f"{self.root}: is not a folder. {cure}")
        found = sorted(find_videos(self.root))
        if not found:
            raise UserError(f"{self.root}: holds no videos. {cure}")
        notes, barred = Notes(str(self.root)), self.barred(found)
        for path in sorted(barred):
            name = path.relative_to(self.root).as_posix()
            notes.add("videos left out because they test a probe", name)
        notes.warn()
        found = [x for x in found if x[0] not in barred]
        if not found:
            raise UserError(f"{self.root}: holds only videos that test a probe. {cure}")
        return in_threads(lambda item: self._video(*item), found)

    def _video(self, path: Path, files: list[Path]) -> Video:
        rate = applied_rate(path, self.source_fps)
        frames = functools.partial(iter_frames, path, source_fps=self.source_fps)
        marked = functools.partial(MarkedVideo, path, source_fps=self.source_fps)
        name = path.relative_to(self.root).as_posix()
        seen = functools.partial(looks.of_video, path)
        return Video(name, fingerprint_files(files, rate), frames, marked=marked, looks=seen)


def find_videos(root: Path) -> Iterator[Found]:
    """Yields each video file, animated image and image folder under `root`, with its files."""
    unlisted: list[OSError] = []
    for folder, _, names in walk(root, unlisted.append):
        paths = (folder / name for name in names)
        videos = [path for path in paths if path.suffix.lower() in VIDEO_SUFFIXES]
        try:
            images = list_images(folder)
        except UserError:  # Reading it fails in the same way, and it is then reported and skipped.
            images = [folder]
        videos += _animations(images)
        yield from ((path, [path]) for path in videos if not _is_pipe(path))
        # Images beside videos are their thumbnails.
        if not videos and images:
            yield folder, images
    # Folders that cannot be listed are passed on, to be reported and skipped as unreadable videos.
    yield from ((Path(error.filename), [Path(error.filename)]) for error in unlisted)


def _animations(images: list[Path]) -> list[Path]:
    """Returns the images that are animated, and so are videos of their own."""

    @functools.cache
    def is_animated(path: Path) -> bool:
        return not _is_pipe(path) and bool(animation_kind(path, ("PNG", "WEBP", "AVIF", "TIFF")))

    suspects = [path for path in images if path.suffix.lower() in ANIMATED_SUFFIXES]
    sample = suspects[:: len(suspects) // IMAGES_OPENED + 1]
    return list(filter(is_animated, suspects)) if any(map(is_animated, sample)) else []


def _is_pipe(path: Path) -> bool:
    """Returns whether the path is a pipe, and warns if so. Opening one would block for ever."""
    try:
        if found := path.is_fifo():
            log.warning("Skipped %s: is a pipe. Save it to a file.", printable(str(path)))
    except OSError:
        return False
    return found


def walk(
    root: Path, on_error: Callable[[OSError], None]
) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Walks like `os.walk`, but sorts, follows each link once, and leaves out hidden names."""
    seen = set()
    for name, subfolders, files in os.walk(root, onerror=on_error, followlinks=True):
        folder = Path(name)
        if (real := folder.resolve()) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(x for x in subfolders if not x.startswith((".", "__MACOSX")))
        yield folder, subfolders, sorted(x for x in files if not x.startswith("."))
