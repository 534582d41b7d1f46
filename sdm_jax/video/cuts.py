"""Finds the cuts between a video's shots with PySceneDetect, while its frames are being read.

Its adaptive detector reports a frame whose colours change three times as much as its neighbours'
do, so fast camera motion is no cut. It finds no fades or dissolves.
"""

import bisect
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

from sdm_jax.errors import UserError
from sdm_jax.video.decoding import DecodedFrame
from sdm_jax.video.images import LazyImage
from sdm_jax.video.reading import iter_timed_frames

THUMBNAIL = (32, 18)  # pixels; at this size, motion changes a picture far less than a cut does
LOOKAHEAD = 2  # the frames that the detector needs to see after one, to judge it
# Animation, and video that was saved at a higher rate, holds each picture for several frames. Next
# to such repeats any motion would look like a cut, so the detector sees them only in a long freeze.
SAME, LONGEST_HOLD = 1.0, 0.35  # the mean difference of two thumbnails, out of 255; and seconds


class MarkedFrame(NamedTuple):
    """A frame, and whether it begins a new shot."""

    frame: np.ndarray  # uint8 [H, W, 3]
    cut: float | None  # the time in seconds of a cut since the frame before, if there is one


class MarkedVideo:
    """The frames that `iter_frames` gives with the same arguments, each as a `MarkedFrame`.

    It can be iterated once. A cut within two frames of either end of the video is missed.

    Attributes:
        cuts: The time of each cut found so far, even of those that no picked frame follows.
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
        self._fed = np.empty(0)  # the last thumbnail that the detector saw
        self._skipped: collections.deque[float] = collections.deque(maxlen=LOOKAHEAD)
        self._decoded, self._marked_cuts = 0, 0
        self._last_time, self._changed_at = 0.0, 0.0
        self.cuts: list[float] = []
        self.seconds, self.aspect = 0.0, 1.0

    def __iter__(self) -> Iterator[MarkedFrame]:
        waiting: collections.deque[tuple[float, np.ndarray]] = collections.deque()
        for time, frame in self._frames:
            repeated = waiting and waiting[-1][0] == time  # A frame held for long is kept once.
            waiting.append(waiting[-1] if repeated else (time, frame))
            while waiting and len(self._times) > LOOKAHEAD and waiting[0][0] <= self._times[0]:
                yield self._marked(*waiting.popleft())
        for time in list(self._skipped):  # so that the last change is judged too
            self._feed(time, self._fed)
        while waiting:
            yield self._marked(*waiting.popleft())

    def _watch(self, time: float, load: LazyImage) -> None:
        """Takes note of a decoded frame, and shows it to the detector unless it is a repeat."""
        if self._decoded:  # The last frame lasts as long as the one before, or as the average one.
            self.seconds = time + min(time - self._last_time, time / self._decoded)
        else:
            self.aspect = operator.truediv(*load().size)
        self._decoded, self._last_time = self._decoded + 1, time
        try:
            thumbnail = self._thumbnail(load)
        except UserError:  # A damaged image is an error only if it is one of the picked frames.
            return
        if len(self._times) > LOOKAHEAD and np.abs(thumbnail - self._fed.astype(int)).mean() < SAME:
            if time < self._changed_at + LONGEST_HOLD:
                self._skipped.append(time)
                return
        else:
            self._changed_at = time
        self._feed(time, thumbnail)

    def _feed(self, time: float, thumbnail: np.ndarray) -> None:
        """Shows a frame to the detector, which then judges the one LOOKAHEAD before it."""
        self._fed = thumbnail
        self._times.append(time)
        self._skipped.clear()
        if self._detector.process_frame(next(self._timecodes), thumbnail):
            self.cuts.append(self._times[0])

    def _marked(self, time: float, frame: np.ndarray) -> MarkedFrame:
        before, self._marked_cuts = self._marked_cuts, bisect.bisect_right(self.cuts, time)
        return MarkedFrame(
            frame, self.cuts[self._marked_cuts - 1] if self._marked_cuts > before else None
        )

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
