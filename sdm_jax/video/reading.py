"""Reads frames at a steady rate, picked by time from a video file or a folder of images."""

import contextlib
import itertools
import numbers
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from sdm_jax.errors import UserError
from sdm_jax.video.containers import has_flag, is_untimed, main_track, open_container
from sdm_jax.video.decoding import decode, states_no_rate
from sdm_jax.video.images import (
    IMAGE_SUFFIXES,
    MAX_SIDE,
    LazyImage,
    lazy_images,
    list_images,
    resize_image,
)
from sdm_jax.video.notices import ASSUMED_FPS, as_user_error, silenced
from sdm_jax.video.sizes import Size

MAX_FPS = 1000
# Frames may be this many seconds apart. One wild timestamp would otherwise repeat one without end.
MAX_GAP = 3600
MAX_REPEATS = 30  # A video longer than MAX_GAP may repeat its average frame this many times.
FAST_STEPS = 10

_END_TOLERANCE = 1e-3  # Matroska rounds times to the millisecond.
_TIE = 1e-9  # Rounding must not choose between two frames that are equally near.

Frame = TypeVar("Frame")


def read_video(
    path: str | os.PathLike[str],
    fps: float = 2.0,
    size: Size | None = 224,
    *,
    source_fps: float | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Reads a video file, an animated image or a folder of images.

    Frame k is the one nearest to k / fps seconds after the first, but never one from more than
    half a period later. Of a file that was cut or joined, what decodes is kept, and one warning
    is logged.

    Args:
        path: The file or folder.
        fps: The rate of the frames that are returned.
        size: Whole frames are resized, without cropping, to a square of this side or to this height
            and width. None keeps the size at which the first is shown.
        source_fps: The rate of a folder of images, or of a file that states none, such as raw
            H.264. Other files ignore it.

    Returns:
        Frames, uint8 RGB [T, H, W, 3] with T >= 1, and their times in seconds, float64 [T].

    Raises:
        UserError: If the video cannot be read. The message is one line that starts with the path.
    """
    frames = np.stack(list(iter_frames(path, fps, size, source_fps=source_fps)))
    return frames, np.arange(len(frames)) / float(fps)


def iter_frames(
    path: str | os.PathLike[str],
    fps: float = 2.0,
    size: Size | None = 224,
    *,
    source_fps: float | None = None,
) -> Iterator[np.ndarray]:
    """Yields the frames of `read_video` one by one, uint8 [H, W, 3], in constant memory.

    A bad argument or a missing file raises at once, and anything else when it is reached.
    """
    return (frame for _, frame in iter_timed_frames(path, fps, size, source_fps))


def iter_timed_frames(
    path: str | os.PathLike[str],
    fps: float,
    size: Size | None,
    source_fps: float | None = None,
    watch: Callable[[float, LazyImage], None] | None = None,
) -> Iterator[tuple[float, np.ndarray]]:
    """Yields each frame of `iter_frames` after the time in seconds at which it was recorded.

    `watch` is called with the time and the image of every frame that is decoded, picked or not.
    """
    _check_rate(path, "fps", fps)
    sides = size if isinstance(size, tuple | list) and len(size) == 2 else [size]
    if size is not None and not all(
        isinstance(x, numbers.Integral) and 1 <= int(x) <= MAX_SIDE for x in sides
    ):
        raise UserError(
            f"{path}: size is {size!r}. Give a whole number from 1 to {MAX_SIDE}, two of them, "
            "or None."
        )
    with as_user_error(path, "a video"):
        timed = _within_limits(path, _timed_images(path, source_fps))

    def watched() -> Iterator[tuple[float, tuple[float, LazyImage]]]:
        previous, checked = 0.0, False
        for time, load in timed:
            # At the first long gap, before anything works on its repeats.
            if not checked and (checked := (time - previous) * float(fps) > MAX_REPEATS):
                _check_dense(path, float(fps), source_fps)
            if watch:
                watch(time, load)
            previous = time
            yield time, (time, load)

    return _to_arrays(path, pick_by_time(watched(), float(fps)), size)


def at_rate(frames: Iterable[Frame], fps: float, source_fps: float | None) -> Iterator[Frame]:
    """Picks from frames in memory as `read_video` does from a file.

    Args:
        frames: Frames that were taken at a steady rate.
        fps: The rate of the frames that are returned.
        source_fps: The rate of `frames`. None says that it is `fps` already.
    """
    if source_fps is None:
        return iter(frames)
    _check_rate("The frames", "source_fps", source_fps)
    timed = ((i / float(source_fps), frame) for i, frame in enumerate(frames))
    first = list(itertools.islice(timed, 1))
    limited = _within_limits("The frames", itertools.chain(first, timed))
    return pick_by_time(limited, float(fps)) if first else iter(())


def applied_rate(path: Path, source_fps: float | None) -> float | None:
    """Returns the rate at which a video that states none is read, and None for any other video.

    The frames depend on this rate, so any cache of them must record it with the video's content.
    """
    if os.path.isdir(path):  # noqa: PTH112, as `Path.is_dir` raises without permission.
        return source_fps
    return float(source_fps or ASSUMED_FPS) if states_no_rate(path) else None


def stated_seconds(path: Path, source_fps: float | None) -> float:
    """Returns a video's length without decoding it, or 0 if no header can be trusted for that."""
    if path.is_dir():
        return len(list_images(path)) / source_fps if source_fps else 0.0
    with contextlib.suppress(UserError), open_container(path) as container:
        track = main_track(path, container)
        if not (is_untimed(container, track) or has_flag(container, "ts_discont")):
            own = float((track.duration or 0) * (track.time_base or 0))
            return own or max((container.duration or 0) - (container.start_time or 0), 0) / 1e6
    return 0.0


def slower_rate(path: Path, fps: float, source_fps: float | None) -> float:
    """Returns `fps`, or a video's own rate if that is lower, so that no frame is read twice.

    A variable rate counts as its usual one, or as fast enough once FAST_STEPS of its steps are.
    """
    if stated := applied_rate(path, source_fps):
        return min(fps, stated) if stated > 0 else fps
    steps, fast = [], 0
    with as_user_error(path, "a video"), silenced():
        for before, after in itertools.pairwise(t for t, _ in _timed_images(path, source_fps)):
            steps.append(after - before)
            if (fast := fast + (steps[-1] < 1 / fps)) == FAST_STEPS:
                return fps
    # Containers round their times, so only a mean of many steps is exact.
    longest = 1.1 * np.median(steps or 0)
    return 1 / max(float(np.mean([x for x in steps if x <= longest] or 0)), 1 / fps)


def pick_by_time(timed: Iterable[tuple[float, Frame]], fps: float) -> Iterator[Frame]:
    """Yields one frame for each time k / fps up to the last frame's, as `read_video` describes.

    Args:
        timed: At least one (seconds, frame) pair, with times that rise from 0.
        fps: The rate of the frames that are yielded.
    """
    stream = iter(timed)
    held_time, held = next(stream)
    k = 0
    for time, frame in stream:
        while (target := k / fps) < time - _TIE:
            wait = time - target
            nearer = wait < target - held_time - _TIE
            # A long-held frame, as in a screen recording, stays on show until the next is due.
            yield frame if nearer and wait <= 0.5 / fps + _TIE else held
            k += 1
        held_time, held = time, frame
    while k / fps <= held_time + _END_TOLERANCE + _TIE:
        yield held
        k += 1


def _check_rate(path: str | os.PathLike[str], name: str, rate: float) -> None:
    if not (isinstance(rate, numbers.Real) and 0 < rate <= MAX_FPS):
        raise UserError(
            f"{path}: {name} is {rate!r}. Give frames per second, above 0 and at most {MAX_FPS}."
        )


def _timed_images(
    path: str | os.PathLike[str], source_fps: float | None
) -> Iterator[tuple[float, LazyImage]]:
    """Checks the path and the rate now, and returns an iterator of (seconds, lazy image)."""
    source = Path(path)
    try:
        file_size = source.stat().st_size
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check the path.") from error
    if not source.is_dir():
        if file_size == 0:
            raise UserError(f"{path}: is empty. Fetch or record it again.")
        if source_fps:
            _check_rate(path, "source_fps", source_fps)
        return decode(source, float(source_fps) if source_fps else None)

    files = list_images(path)
    if not files:
        raise UserError(
            f"{path}: is a folder with no images. Give a video file, or a folder of "
            f"{', '.join(IMAGE_SUFFIXES)} files."
        )
    if source_fps is None:
        raise UserError(
            f"{path}: is a folder of images, which has no frame rate of its own. "
            "Give source_fps (or --source-fps), the rate at which they were taken."
        )
    _check_rate(path, "source_fps", source_fps)
    return ((i / float(source_fps), load) for i, load in enumerate(lazy_images(files)))


def _within_limits(
    path: str | os.PathLike[str], timed: Iterable[tuple[float, Frame]]
) -> Iterator[tuple[float, Frame]]:
    """Passes timed frames on, and raises a UserError for too long a gap or too high a rate.

    It checks the mean rate, since a live recording may stamp a burst of frames with one time.
    """
    previous, intervals = 0.0, 0
    for intervals, (time, frame) in enumerate(timed):
        if time - previous > MAX_GAP:
            raise UserError(
                f"{path}: time jumps from {previous:.2f} s to {time:.2f} s, past the limit of "
                f"{MAX_GAP} s between frames. Split it there, or give it a steady frame rate."
            )
        if intervals > MAX_FPS:
            _check_mean_rate(path, intervals, time)
        previous = time
        yield time, frame
    _check_mean_rate(path, intervals, previous)


def _check_dense(path: str | os.PathLike[str], fps: float, source_fps: float | None) -> None:
    """Looks through a whole video, and refuses a long one that would be nearly all repeats."""
    with silenced():
        times = [t for t, _ in _within_limits(path, _timed_images(path, source_fps))]
    if times[-1] > MAX_GAP and times[-1] * fps > MAX_REPEATS * len(times):
        raise UserError(
            f"{path}: has only {len(times):,} frames in {times[-1] / 3600:.1f} hours, so at "
            f"{fps:g} a second nearly all would be repeats. Save it at the rate at which it "
            "should be played."
        )


def _check_mean_rate(path: str | os.PathLike[str], intervals: int, seconds: float) -> None:
    if intervals > MAX_FPS * (seconds + _END_TOLERANCE + _TIE):
        raise UserError(
            f"{path}: has {intervals + 1} frames in {seconds:.3g} s, past the limit of {MAX_FPS} "
            "frames a second. Save it again at the rate at which it should be played."
        )


def _to_arrays(
    path: str | os.PathLike[str], picked: Iterable[tuple[float, LazyImage]], size: Size | None
) -> Iterator[tuple[float, np.ndarray]]:
    """Loads and resizes the picked images. One that is picked twice in a row is loaded once."""
    previous = None
    with as_user_error(path, "a video"):
        for time, load in picked:
            if load is not previous:
                image = load()
                # A stream may change its size; an array may not.
                size = size or (image.height, image.width)
                image, previous = resize_image(image, size), load
            yield time, np.array(image)


def listed_clips(clips: Iterable[Any]) -> list[Any]:
    """Returns the clips as a list. Raises UserError for one video, or an entry that is none."""
    if isinstance(clips, str | os.PathLike) or getattr(clips, "ndim", None) == 4:
        raise UserError("The clips are one video. Give a list of videos, such as [video].")
    clips = list(clips)
    for index, clip in enumerate(clips):
        if not isinstance(clip, os.PathLike | Iterable):
            raise UserError(f"Clip {index}: is {clip!r}. Give a path, or uint8 RGB frames.")
    return clips


def check_window(window: int) -> None:
    """Raises UserError unless the window is 0 or a whole number of 2 or more frames."""
    if not (isinstance(window, numbers.Integral) and (window == 0 or window >= 2)):
        raise UserError(f"The window is {window!r}. Give 2 or more frames, or 0 for no restarts.")


def restarts_at(frame: int, window: int) -> bool:
    """Returns whether the transition that ends at `frame` is the first of a window."""
    return (frame - 1) % (window - 1) == 0 if window else frame == 1
