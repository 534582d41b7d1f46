"""Runs a model over many videos, shot by shot. Both `sdm embed` and `sdm tag` read videos here.

Axes: S transitions, D width.
"""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from ml_collections import ConfigDict

from sdm_jax.data.prefetching import prefetched
from sdm_jax.errors import UserError
from sdm_jax.files import shown_name
from sdm_jax.tagging.evidence import Evidence, read_tags
from sdm_jax.tagging.tags import Tags, transitions_by_shot
from sdm_jax.video.bars import without_captions
from sdm_jax.video.cuts import MarkedVideo, Picture
from sdm_jax.video.reading import restarts_at

COLUMNS = ("video", "shot", "start_s", "end_s", *Tags._fields)
KEPT_FRAMES = 6  # A shot keeps this many to twice as many of its frames, evenly spaced.
SETTLED = 16  # Once a frame has been repeated this often, its tokens are repeated too.

Arrays = dict[str, np.ndarray]
Preview = Callable[[list[Picture]], bytes]
Row = dict[str, Any]  # by the names in COLUMNS


class Model(Protocol):
    """What this module needs of `trained.Encoder`, which documents each member."""

    @property
    def config(self) -> ConfigDict: ...

    @property
    def probes(self) -> Mapping[str, Any]: ...

    def motions(self, arrays: Arrays, refined: bool) -> Arrays: ...

    def transitions(self, items: Iterable[tuple[Any, np.ndarray, bool]]) -> Iterator[Any]: ...


@dataclasses.dataclass(eq=False)
class Video:
    """A video to read, and then what was read of it.

    Attributes:
        path: The file or the folder of images.
        cuts: The time of each of its edits. They are found unless they are given.
        seconds: Its length.
        arrays: `primary` and `residual` [S, D], `cuts` and `steps` [S], and `times` [S + 1], as
            `sdm embed` saves them.
        evidence: What the matches say of each transition.
        previews: The preview of each shot, by its start, if any were asked for.
        error: What stopped it from being read, if anything did.
    """

    path: Path
    cuts: Sequence[float] | None = None
    seconds: float = 0.0
    arrays: Arrays = dataclasses.field(default_factory=dict)
    evidence: list[Evidence] = dataclasses.field(default_factory=list)
    previews: dict[float, bytes] = dataclasses.field(default_factory=dict)
    error: UserError | None = None

    @property
    def bounds(self) -> list[float]:
        """The times at which its shots start, and at which the last one ends."""
        return [0.0, *(self.cuts or ()), self.seconds]


@dataclasses.dataclass(eq=False)
class _Reading:
    """A video on its way through the model, which lags behind the decoder."""

    video: Video
    # Each transition's edit, and how many frames the model sees for it. A held frame has none.
    plan: list[tuple[float | None, int]] = dataclasses.field(default_factory=list)
    tokens: list[Any] = dataclasses.field(default_factory=list)
    evidence: list[Evidence] = dataclasses.field(default_factory=list)

    def finished(self, fps: float) -> Video:
        """Returns the video, with one row for each transition."""
        if self.video.error:
            return self.video
        rows, steps, stop = [], [], 0
        for cut, count in self.plan:
            stop += count
            seen = slice(stop - max(count, 1), stop)
            rows.append([np.mean(x, axis=0) for x in zip(*self.tokens[seen], strict=True)])
            self.video.evidence.append(evidence := Evidence.mean(self.evidence[seen]))
            steps.append(max(count, 1) if cut is None and evidence.is_readable else 0)
        primary, residual = map(np.array, zip(*rows, strict=True))
        cuts = np.array([cut for cut, _ in self.plan], float)  # None becomes NaN.
        self.video.arrays = dict(
            primary=primary, residual=residual, cuts=cuts, steps=np.array(steps)
        )
        self.video.arrays["times"] = np.arange(len(rows) + 1) / fps
        return self.video


def read_videos(
    model: Model,
    videos: Iterable[Video],
    source_fps: float | None = None,
    on_transition: Callable[[], None] | None = None,
    preview: Preview | None = None,
    window: int = 0,
) -> Iterator[Video]:
    """Reads each video and yields it, in order. The recurrence restarts in every shot.

    Args:
        model: Gives the tokens.
        videos: The videos to read.
        source_fps: The rate of those that state none.
        on_transition: Called for each transition that gets its tokens, to show progress.
        preview: Makes a shot's preview from a few of its pictures, if it has any.
        window: The recurrence also restarts for each run of this many frames, unless it is 0.
    """
    fps, size = model.config.features.fps, model.config.features.image_size
    settles = model.config.model.matching and not window  # A transformer's tokens can drift.
    unfinished: collections.deque[_Reading] = collections.deque()

    def decoded(video: Video) -> Iterator[Picture]:
        try:
            marked = MarkedVideo(video.path, fps, size, source_fps, video.cuts)
            pictures = marked.pictures()
            if len(first := list(itertools.islice(pictures, 2))) < 2:
                raise UserError(
                    f"{video.path}: is too short. A token needs two frames, {1 / fps:g} s apart."
                )
            yield from itertools.chain(first, pictures)
            video.seconds, video.cuts = marked.seconds, marked.cuts
        except UserError as error:
            video.error = error

    def items(video: Video, pictures: Iterator[Picture]) -> Iterator[tuple[Any, np.ndarray, bool]]:
        unfinished.append(reading := _Reading(video))
        t = repeats = 0
        last = before = None
        for picture in _previewed(video, pictures, preview) if preview else pictures:
            if last is None:
                yield None, picture.frame, False
            else:
                t = t + 1 if picture.cut is None else 0
                same = t and not picture.between and np.array_equal(picture.frame, last.frame)
                repeats = repeats + 1 if same else 0
                frames = [] if settles and repeats > SETTLED else [*picture.between, picture.frame]
                reading.plan.append((picture.cut, len(frames)))
                key = reading, last.shape, picture.shape
                for i, frame in enumerate(frames):
                    hidden = without_captions(before, frame) if t else frame
                    yield key, hidden, restarts_at(t, window) and not i
                    before = frame
            last, before = picture, picture.frame

    with contextlib.closing(prefetched((x, decoded(x)) for x in videos)) as ahead:
        frames = itertools.chain.from_iterable(itertools.starmap(items, ahead))
        for key, motion, matches in model.transitions(frames):
            if key:
                reading, before, (height, width) = key
                while unfinished[0] is not reading:  # Tokens come in order, so it has all its own.
                    yield unfinished.popleft().finished(fps)
                reading.tokens.append(motion)
                evidence = Evidence.of(motion.primary, matches, width / height)
                if before != (height, width):  # Bars came or went, which only looks like a move.
                    evidence = evidence._replace(is_readable=False)
                reading.evidence.append(evidence)
                if on_transition:
                    on_transition()
    yield from (x.finished(fps) for x in unfinished)


def _previewed(video: Video, pictures: Iterable[Picture], preview: Preview) -> Iterator[Picture]:
    """Passes pictures on, and previews a few of each shot's at its end."""
    start, kept, count, stride = 0.0, list[Picture](), 0, 1
    for picture in pictures:
        if picture.cut is not None:
            if picture.cut != start:
                video.previews[start] = preview(kept)
            start, kept, count, stride = picture.cut, [], 0, 1
        if count % stride == 0:
            kept.append(picture)
        if len(kept) == 2 * KEPT_FRAMES:
            kept, stride = kept[::2], 2 * stride
        count += 1
        yield picture
    if kept:
        video.previews[start] = preview(kept)


def check_can_tag(model: Model) -> None:
    """Raises UserError unless the model can turn both of its tokens into motion."""
    if not {"camera", "object"} <= model.probes.keys():
        raise UserError(
            "Tags need a model with camera and object readouts, and this one lacks them. Use the "
            "built-in model, or fit them with `sdm probe`."
        )


def rows_of(model: Model, video: Video) -> list[Row]:
    """Returns one row of tags for each of a video's shots, or raises its error."""
    if video.error:
        raise video.error
    fps, rows = model.config.features.fps, []
    # Geometry sharpens a true arc, but also makes one of a mover or a caption before a pan.
    arrays = video.arrays | model.motions(video.arrays, refined=False)
    shots = transitions_by_shot(video.bounds, arrays.pop("times"), np.isnan(arrays["cuts"]))
    for i, (start, end) in enumerate(itertools.pairwise(video.bounds)):
        own, evidence = shots[i], [video.evidence[t] for t in shots[i]]
        tags = read_tags({name: x[own] for name, x in arrays.items()}, evidence, fps)
        place = dict(shot=i, start_s=round(start, 3), end_s=round(end, 3))
        rows.append(dict(video=shown_name(video.path), **place, **tags._asdict()))
    return rows
