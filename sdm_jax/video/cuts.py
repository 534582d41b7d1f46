"""Reads a video's frames in one pass, and marks its edits: cuts, fades, dissolves and wipes.

Optical flow follows the picture through small grey copies of its frames. The loss between two
frames is the part of their pattern that differs along that flow, from 0 to about 1. It ignores
brightness and contrast, so neither lighting nor the camera's motion causes much of it.

- A cut loses far more between two neighbouring frames than the steps around it do.
- A dissolve or a wipe loses much over a second, and nearly as much as its steps do together. Things
  that move and bend lose a little at every step, which adds up to far more than the whole.
- Blank frames and flashes are stepped over, so a fade is a cut across its blank frames.
"""

import bisect
import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from sdm_jax.errors import UserError
from sdm_jax.video.bars import likely_box, with_boxes
from sdm_jax.video.decoding import DecodedFrame
from sdm_jax.video.images import LazyImage, resize
from sdm_jax.video.reading import iter_timed_frames
from sdm_jax.video.sizes import Size

THUMBNAIL = (192, 108)  # pixels; the flow is found at half this size
STEP = 0.15  # The picture is followed in steps of at least this many seconds.
LOST = 0.3  # A step that loses more is followed through the frames within it.
BLANK = 0.02  # A frame is blank if its pattern has a lower mean square.
LONG_BLANK = 2.0  # After this many blank seconds, any picture begins a new shot.
# A cut loses more than the first of these, plus the second times what a step nearby does.
CUT = (0.27, 1.5)
# So does a gradual edit, against the sum of its steps, by the number of steps on either side.
GRADUAL = {3: (0.55, 0.2), 6: (0.6, 0.25)}
LAG = max(GRADUAL) + 5  # A step is judged once this many have followed it.

_GRID = np.mgrid[: THUMBNAIL[1] // 2, : THUMBNAIL[0] // 2][::-1].transpose(1, 2, 0).astype("f", "C")

# A picture that moves by more than the first fraction of its side between two frames is also read
# between them, in steps of about the second.
FAST, SHIFT_PER_STEP = 0.25, 0.15
CLOSEST = 0.015  # Frames that are kept for that are at least this many seconds apart.

Item = TypeVar("Item")


class Edit(NamedTuple):
    """A change of shot at `time`. Frames between `start` and `end` belong to neither shot."""

    time: float
    start: float
    end: float


@dataclasses.dataclass(eq=False)
class Thumbnail:
    """A frame's time in seconds, and its brightness as uint8 of the size THUMBNAIL."""

    time: float
    grey: np.ndarray

    @functools.cached_property
    def pattern(self) -> np.ndarray:
        """The picture's detail [H, W] over its local contrast. It is NaN in any bars."""
        box = tuple(slice(-(-x.start // 2), x.stop // 2) for x in likely_box(self.grey))
        grey = cv2.pyrDown(self.grey.astype(np.float32))[box]
        detail = grey - cv2.GaussianBlur(grey, (0, 0), 3)
        variance = cv2.GaussianBlur(detail**2, (0, 0), 3)
        pattern = np.full(_GRID.shape[:2], np.nan, np.float32)
        pattern[box] = detail / np.sqrt(variance + variance.mean() / 10 + 0.25)
        return pattern


class Link(NamedTuple):
    """How one frame follows from an earlier one."""

    before: Thumbnail
    after: Thumbnail
    flow: np.ndarray  # [H, W, 2], from each pixel of `after` to where it was in `before`
    loss: float  # within what both frames show
    overlap: float  # the fraction of the picture that they both show
    jump: float | None = None  # the time of a frame that has lost the one just before it

    @property
    def shift(self) -> float:
        """How far the picture has moved, in its widths or heights."""
        return float(np.median(np.abs(self.flow / _GRID.shape[1::-1]).max(axis=-1)))


class EditFinder:
    """Takes a video's frames in order, and finds its edits a second or two later.

    Attributes:
        edits: Those found so far.
        settled: No further edit will start before this time.
    """

    def __init__(self) -> None:
        self._flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._flow.setFinestScale(0)
        self._flow.setPatchStride(6)
        self._frames: list[Thumbnail] = []  # since the last step
        self._steps: list[Link] = []
        self._judged = 0  # of the steps
        self._has_ended = False  # whether a shot has ended in blank frames
        self.edits: list[Edit] = []
        self.settled = 0.0

    def add(self, frame: Thumbnail) -> None:
        """Takes the next frame."""
        self._frames.append(frame)
        if frame.time >= self._frames[0].time + STEP:
            self._step()
            self._judge(len(self._steps) - LAG)

    def finish(self) -> None:
        """Judges the last frames."""
        if len(self._frames) > 1:
            self._step()
        self._judge(len(self._steps))
        self.settled = math.inf

    def follow(self, frames: Sequence[Thumbnail]) -> Link:
        """Links the last of consecutive frames to the first, if need be through those between."""
        link = self._match(frames[0], frames[-1])
        if link.loss < LOST:
            return link
        if len(frames) == 2:
            return link._replace(jump=frames[-1].time)
        middle = len(frames) // 2
        halves = self.follow(frames[: middle + 1]), self.follow(frames[middle:])
        chained = _chained(halves)
        return chained._replace(
            loss=min(link.loss, chained.loss), jump=max(halves, key=lambda x: x.loss).jump
        )

    def _match(self, before: Thumbnail, after: Thumbnail) -> Link:
        seen = np.isfinite(before.pattern + after.pattern)
        patterns = [np.where(seen, x.pattern, 0) for x in (after, before)]
        images = [cv2.convertScaleAbs(x + 3, alpha=42) for x in patterns]

        def from_shift(*shift: float) -> Link:
            flow = self._flow.calc(*images, np.full_like(_GRID, shift))  # type: ignore[call-overload]
            return _link(before, after, flow)

        if (link := from_shift(0, 0)).loss > LOST / 2:  # The flow reaches only a few pixels.
            shifted = from_shift(*_best_shift(*patterns))
            return shifted if shifted.loss < 0.6 * link.loss else link
        return link

    def _step(self) -> None:
        frames, steps = self._frames, self._steps
        self._frames = frames[-1:]
        now = frames[-1].time
        if _is_blank(frames[-1]):
            if not steps or now > steps[-1].after.time + LONG_BLANK:
                self._judge(len(steps))
                self._has_ended |= bool(steps)
                self._steps, self._judged, self.settled = [], 0, now
            return
        if not _is_blank(frames[0]):
            link = self.follow(frames)
        elif steps:
            link = self._match(steps[-1].after, frames[-1])
        else:
            self.edits += [Edit(now, now, now)] * self._has_ended
            return
        # The last step may have led into a flash.
        if len(steps) > self._judged and (lost := min(link.loss, steps[-1].loss)) > LOST:
            across = self._match(steps[-1].before, link.after)
            if across.loss < lost / 2:
                steps[-1] = across
                return
        steps.append(link)

    def _judge(self, until: int) -> None:
        steps = self._steps
        for i in range(self._judged, until):
            last = self.edits[-1].end if self.edits else -math.inf
            if steps[i].after.time > last and (edit := self._cut(i) or self._gradual(i, last)):
                self.edits.append(edit._replace(start=max(edit.start, last, self.settled)))
        if until > self._judged:
            done = max(until - max(GRADUAL), 0)
            del steps[:done]
            self._judged, self.settled = until - done, steps[0].before.time

    def _cut(self, i: int) -> Edit | None:
        step, around = self._steps[i], self._steps[max(i - 2, 0) : i + 3]
        # The largest of four is passed over, as it may be another cut.
        nearby = sorted(x.loss for x in around if x is not step)[:3]
        if len(nearby) < 2 or step.loss < CUT[0] + CUT[1] * nearby[-1]:
            return None
        if step.jump is not None:
            return Edit(step.jump, step.jump, step.jump)
        return Edit(step.after.time, around[0].before.time, around[-1].after.time)

    def _gradual(self, i: int, last: float) -> Edit | None:
        """Returns the gradual edit about the start of step i, which must begin after `last`."""
        for reach, (least, allowance) in GRADUAL.items():
            first, stop = max(i - reach, 0), min(i + reach, len(self._steps))
            steps, later = self._steps[first:stop], self._steps[max(i + 1 - reach, 0) : stop + 1]
            losses = np.array([x.loss for x in steps]).clip(1e-6)
            if steps[0].before.time < last or any(map(self._cut, range(i, stop))):
                break
            lost = _lost(steps)
            if len(steps) > 2 and lost > least + allowance * losses.sum() and lost >= _lost(later):
                times = np.array([(x.before.time + x.after.time) / 2 for x in steps])
                middle = float(np.average(times, weights=losses**2))
                half = STEP + 1.5 * math.sqrt(np.average((times - middle) ** 2, weights=losses))
                return Edit(middle, middle - half, middle + half)
        return None


def _best_shift(after: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Returns the shift (right, down), of up to half the frame, that best aligns two patterns."""
    down, right = np.array(after.shape) // 2
    scores = cv2.matchTemplate(np.pad(before, [[down], [right]]), after, cv2.TM_CCORR_NORMED)
    return np.subtract(cv2.minMaxLoc(scores)[3], [right, down])


def _is_blank(frame: Thumbnail) -> bool:
    return np.nanmean(frame.pattern**2) < BLANK


def _lost(steps: Sequence[Link]) -> float:
    """Returns the loss over consecutive steps. What has left the frame is not lost."""
    whole = _chained(steps)
    return whole.loss * whole.overlap


def _chained(links: Sequence[Link]) -> Link:
    flow = links[-1].flow
    for link in links[-2::-1]:
        flow = flow + cv2.remap(
            link.flow, _GRID + flow, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE
        )
    return _link(links[0].before, links[-1].after, flow)


def _link(before: Thumbnail, after: Thumbnail, flow: np.ndarray) -> Link:
    moved = cv2.remap(before.pattern, _GRID + flow, None, cv2.INTER_LINEAR, borderValue=np.nan)
    both = np.isfinite(moved + after.pattern)
    a, b = moved[both], after.pattern[both]
    loss = 1 - 2 * a @ b / (a @ a + b @ b + 1)
    return Link(before, after, flow, float(loss), len(a) / np.isfinite(after.pattern).sum())


class MarkedFrame(NamedTuple):
    """A frame, and the time in seconds of any edit between the frame before and it.

    Every frame within a gradual edit has that edit's time, as does the first after it.
    """

    frame: np.ndarray  # uint8 [H, W, 3]
    cut: float | None


class Picture(NamedTuple):
    """What a frame shows between its bars."""

    frame: np.ndarray  # uint8 [H, W, 3]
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
        size: Size | None,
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

    def _timed(self, size: Size | None) -> Iterator[tuple[float, np.ndarray]]:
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
