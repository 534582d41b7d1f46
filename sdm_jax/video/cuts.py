"""Reads a video's frames in one pass, and marks those that an edit parts from the frame before."""

import bisect
import collections
import contextlib
import itertools
import math
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from sdm_jax.errors import UserError
from sdm_jax.video.bars import with_boxes
from sdm_jax.video.decoding import DecodedFrame
from sdm_jax.video.edits import THUMBNAIL, Edit, EditFinder, Thumbnail
from sdm_jax.video.images import LazyImage, resize
from sdm_jax.video.reading import iter_timed_frames

# A picture that moves by more than the first fraction of its side between two frames is also read
# between them, in steps of about the second.
FAST, SHIFT_PER_STEP = 0.25, 0.15
CLOSEST = 0.015  # Frames that are kept for that are at least this many seconds apart.

Item = TypeVar("Item")


class MarkedFrame(NamedTuple):
    """A frame, and the time in seconds of any edit between the frame before and it.

    Every frame within a gradual edit has that edit's time, as does the first after it.
    """

    frame: np.ndarray  # uint8 [H, W, 3]
    cut: float | None


class Picture(NamedTuple):
    """What a frame shows between its bars."""

    frame: np.ndarray  # uint8 [size, size, 3]
    cut: float | None  # as in `MarkedFrame`
    shape: tuple[int, int]  # its height and width in the video's own pixels
    between: list[np.ndarray]  # the pictures since the one before, if the camera moved fast


class MarkedVideo:
    """The frames that `iter_frames` gives with the same arguments, each as a `MarkedFrame`.

    It can be iterated once. If `cuts` gives times in seconds, it looks for no edits of its own.

    Attributes:
        seconds: How long the video has lasted so far, to the end of its last decoded frame.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        fps: float,
        size: int | None,
        source_fps: float | None = None,
        cuts: Sequence[float] | None = None,
    ) -> None:
        self._path, self._fps, self._size, self._source_fps = path, fps, size, source_fps
        self._finder, self._reformatter = EditFinder(), VideoReformatter()
        # Tables round their times to the millisecond.
        given = [Edit(x, x - 1e-3, x - 1e-3) for x in sorted(set(cuts or ())) if x > 0]
        self._edits = self._finder.edits if cuts is None else given
        self._recent: list[tuple[Thumbnail, LazyImage]] | None = None
        self._decoded, self._last_time, self.seconds = 0, 0.0, 0.0

    @property
    def cuts(self) -> list[float]:
        """The time of each edit so far, even of those that no picked frame follows."""
        return [edit.time for edit in self._edits if edit.time < self.seconds]

    def __iter__(self) -> Iterator[MarkedFrame]:
        return itertools.starmap(MarkedFrame, self._marked(self._timed(self._size)))

    def pictures(self) -> Iterator[Picture]:
        """Yields the frames as a model should see them, in place of iterating."""
        self._recent = []
        extras: collections.deque[tuple[float, list[np.ndarray]]] = collections.deque()

        def frames() -> Iterator[np.ndarray]:
            for time, frame in self._timed(None):
                extras.append((time, [x for x in self._between(time) if x.shape == frame.shape]))
                yield frame

        def cropped() -> Iterator[tuple[float, Picture]]:
            for frame, box in with_boxes(frames()):
                time, between = extras.popleft()
                pictures = np.array([x[box] for x in (*between, frame)])
                *between, last = resize(pictures, self._size) if self._size else pictures
                yield time, Picture(last, None, pictures.shape[1:3], between)

        return (x._replace(cut=cut) for x, cut in self._marked(cropped()))

    def _timed(self, size: int | None) -> Iterator[tuple[float, np.ndarray]]:
        return iter_timed_frames(self._path, self._fps, size, self._source_fps, self._watch)

    def _marked(self, timed: Iterable[tuple[float, Item]]) -> Iterator[tuple[Item, float | None]]:
        """Holds each item back until the edits up to its time are known."""
        waiting: collections.deque[tuple[float, Item]] = collections.deque()
        before = math.inf
        for entry in itertools.chain(timed, [None]):
            if entry is None:
                self._finder.finish()
            else:  # A frame that is held for long is kept once.
                waiting.append(waiting[-1] if waiting and waiting[-1][0] == entry[0] else entry)
            while waiting and waiting[0][0] < self._finder.settled:
                time, item = waiting.popleft()
                begun = bisect.bisect_right(self._edits, time, key=operator.attrgetter("start"))
                spans = begun and before < min(time, self._edits[begun - 1].end)
                yield item, self._edits[begun - 1].time if spans else None
                before = time

    def _between(self, time: float) -> list[np.ndarray]:
        """Returns the frames that are needed between the last picked one and the one at `time`."""
        recent = self._recent or []
        passed = [x for x in recent if x[0].time <= time]
        del recent[: max(len(passed) - 1, 0)]
        if len(passed) < 3 or (shift := self._finder.follow([x for x, _ in passed]).shift) < FAST:
            return []
        steps = min(math.ceil(shift / SHIFT_PER_STEP), len(passed) - 1)
        chosen = np.linspace(0, len(passed) - 1, steps + 1).round().astype(int)[1:-1]
        return [np.asarray(passed[i][1]()) for i in chosen]

    def _watch(self, time: float, load: LazyImage) -> None:
        """Takes note of a decoded frame, picked or not."""
        if self._decoded:  # The last frame lasts as long as the one before, or as the average one.
            self.seconds = time + min(time - self._last_time, time / self._decoded)
        self._decoded, self._last_time = self._decoded + 1, time
        try:
            thumbnail = Thumbnail(time, self._grey(load))
        except UserError:  # A damaged image is an error only if it is one of the picked frames.
            return
        self._finder.add(thumbnail)
        recent = self._recent
        if recent is not None and (not recent or time >= recent[-1][0].time + CLOSEST):
            recent.append((thumbnail, load))

    def _grey(self, load: LazyImage) -> np.ndarray:
        if isinstance(load, DecodedFrame):  # This spares converting the whole frame to RGB.
            with contextlib.suppress(av.FFmpegError):  # `load` knows more kinds of colour.
                # Enlarging by area would draw a fixed grid over the picture.
                method = "AREA" if load.frame.width >= THUMBNAIL[0] else "BICUBIC"
                small = self._reformatter.reformat(
                    load.frame, *THUMBNAIL, "gray", interpolation=method, threads=1
                )
                return np.ascontiguousarray(small.to_ndarray())
        return np.asarray(load().convert("L").resize(THUMBNAIL, Image.Resampling.BICUBIC))
