"""Finds the cuts between a video's shots with PySceneDetect, while its frames are being read.

Its adaptive detector reports a frame whose colours change three times as much as its neighbours'
do, so fast camera motion is no cut. It finds no fades or dissolves.
"""

import collections
import itertools
import math
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from sdm_jax.data.images import LazyImage
from sdm_jax.data.video import iter_frames

# The detector sees frames at least this many seconds apart, which is 7.5 a second of most videos.
# Converting every frame to RGB would cost more than decoding it.
SPACING = 0.12
THUMBNAIL = (32, 18)  # pixels; at this size, motion changes a picture far less than a cut does
LOOKAHEAD = 2  # the frames that the detector needs to see after one, to judge it


class MarkedFrame(NamedTuple):
    """A frame, and whether it begins a new shot."""

    frame: np.ndarray  # uint8 [H, W, 3]
    cut: float | None  # the time in seconds of a cut since the frame before, if there is one


class _Sample(NamedTuple):
    time: float
    thumbnail: np.ndarray


class MarkedVideo:
    """The frames that `iter_frames` gives with the same arguments, each as a `MarkedFrame`.

    It can be iterated once. A cut within two of the detector's frames of either end is missed.

    Attributes:
        seconds: How long the video has lasted so far, to the end of its last decoded frame.
        aspect: The width of its picture over the height, once a frame has been read.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        fps: float,
        size: int | None,
        source_fps: float | None = None,
    ) -> None:
        import scenedetect  # It imports OpenCV, which nothing that ignores cuts should wait for.

        self._frames = iter_frames(path, fps, size, source_fps=source_fps, watch=self._watch)
        self._fps, self._last_time = fps, 0.0
        self._detector = scenedetect.AdaptiveDetector(min_scene_len=1, window_width=LOOKAHEAD)
        self._timecodes = (scenedetect.FrameTimecode(i, 1 / SPACING) for i in itertools.count())
        self._samples: collections.deque[_Sample] = collections.deque(maxlen=LOOKAHEAD + 2)
        self._cuts: collections.deque[tuple[_Sample, _Sample]] = collections.deque()
        self._judged_until = -math.inf  # No cut before this time is still to be found.
        self.seconds, self.aspect = 0.0, 1.0

    def __iter__(self) -> Iterator[MarkedFrame]:
        waiting: collections.deque[tuple[float, np.ndarray]] = collections.deque()
        for k, frame in enumerate(self._frames):
            if waiting and np.array_equal(frame, waiting[-1][1]):
                frame = waiting[-1][1]  # A frame that is held for long is kept only once.
            waiting.append((k / self._fps, frame))
            while waiting and waiting[0][0] <= self._judged_until:
                yield self._marked(*waiting.popleft())
        while waiting:
            yield self._marked(*waiting.popleft())

    def _watch(self, time: float, load: LazyImage) -> None:
        """Shows a decoded frame to the detector, if enough time has passed since the last."""
        self.seconds, self._last_time = 2 * time - self._last_time, time
        if self._samples and time < self._samples[-1].time + SPACING:
            return
        image = load()
        self.aspect = image.width / image.height
        self._samples.append(_Sample(time, thumbnail := _thumbnail(image)))
        if self._detector.process_frame(next(self._timecodes), thumbnail):
            self._cuts.append((self._samples[-LOOKAHEAD - 2], self._samples[-LOOKAHEAD - 1]))
        if len(self._samples) > LOOKAHEAD:
            self._judged_until = self._samples[-LOOKAHEAD - 1].time

    def _marked(self, time: float, frame: np.ndarray) -> MarkedFrame:
        cut = None
        while self._cuts and _follows(time, frame, *self._cuts[0]):
            _, after = self._cuts.popleft()
            cut = min(after.time, time)
        return MarkedFrame(frame, cut)


def _follows(time: float, frame: np.ndarray, before: _Sample, after: _Sample) -> bool:
    """Whether a frame comes after the cut between two samples. Between them, its looks decide."""
    if not before.time < time < after.time:
        return time >= after.time
    own = _thumbnail(Image.fromarray(frame)).astype(int)
    return bool(np.abs(own - after.thumbnail).sum() < np.abs(own - before.thumbnail).sum())


def _thumbnail(image: Image.Image) -> np.ndarray:
    """Returns a tiny copy of an RGB image, with the BGR channels that the detector expects."""
    small = image.resize(THUMBNAIL, Image.Resampling.BOX, reducing_gap=2)
    return np.ascontiguousarray(np.asarray(small)[..., ::-1])
