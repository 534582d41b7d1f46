"""Finds the cuts between a video's shots with PySceneDetect, while its frames are being read.

Its adaptive detector reports a frame whose colours change three times as much as its neighbours'
do, so fast camera motion is no cut. It finds no fades or dissolves.
"""

import collections
import contextlib
import itertools
import operator
import os
from collections.abc import Iterator
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from sdm_jax.data.decoding import DecodedFrame
from sdm_jax.data.images import LazyImage
from sdm_jax.data.video import iter_timed_frames

THUMBNAIL = (32, 18)  # pixels; at this size, motion changes a picture far less than a cut does
LOOKAHEAD = 2  # the frames that the detector needs to see after one, to judge it


class MarkedFrame(NamedTuple):
    """A frame, and whether it begins a new shot."""

    frame: np.ndarray  # uint8 [H, W, 3]
    cut: float | None  # the time in seconds of a cut since the frame before, if there is one


class MarkedVideo:
    """The frames that `iter_frames` gives with the same arguments, each as a `MarkedFrame`.

    It can be iterated once. A cut within two frames of either end of the video is missed.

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

        self._frames = iter_timed_frames(path, fps, size, source_fps, self._watch)
        self._detector = scenedetect.AdaptiveDetector(min_scene_len=1, window_width=LOOKAHEAD)
        self._timecodes = (scenedetect.FrameTimecode(i, 1.0) for i in itertools.count())
        self._reformatter = VideoReformatter()
        self._times: collections.deque[float] = collections.deque(maxlen=LOOKAHEAD + 1)
        self._cuts: collections.deque[float] = collections.deque()
        self.seconds, self.aspect = 0.0, 1.0

    def __iter__(self) -> Iterator[MarkedFrame]:
        waiting: collections.deque[tuple[float, np.ndarray]] = collections.deque()
        for time, frame in self._frames:
            repeated = waiting and waiting[-1][0] == time  # A frame held for long is kept once.
            waiting.append(waiting[-1] if repeated else (time, frame))
            while waiting and len(self._times) > LOOKAHEAD and waiting[0][0] <= self._times[0]:
                yield self._marked(*waiting.popleft())
        while waiting:
            yield self._marked(*waiting.popleft())

    def _watch(self, time: float, load: LazyImage) -> None:
        """Shows a decoded frame to the detector, which then judges the one LOOKAHEAD before it."""
        if self._times:
            self.seconds = 2 * time - self._times[-1]
        else:
            self.aspect = operator.truediv(*load().size)
        self._times.append(time)
        if self._detector.process_frame(next(self._timecodes), self._thumbnail(load)):
            self._cuts.append(self._times[0])

    def _marked(self, time: float, frame: np.ndarray) -> MarkedFrame:
        cut = None
        while self._cuts and self._cuts[0] <= time:
            cut = self._cuts.popleft()
        return MarkedFrame(frame, cut)

    def _thumbnail(self, load: LazyImage) -> np.ndarray:
        """Returns a tiny copy of a frame, with the BGR channels that the detector expects."""
        if isinstance(load, DecodedFrame):  # This spares converting the whole frame to RGB.
            with contextlib.suppress(av.FFmpegError):  # `load` knows more kinds of colour.
                small = self._reformatter.reformat(
                    load.frame, *THUMBNAIL, "bgr24", interpolation="AREA", threads=1
                )
                return np.ascontiguousarray(small.to_ndarray())
        image = load().resize(THUMBNAIL, Image.Resampling.BOX)
        return np.ascontiguousarray(np.asarray(image)[..., ::-1])
