"""Runs a model over the shots of many videos, restarting its recurrence at every cut."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sdm_jax.data.prefetching import prefetched
from sdm_jax.errors import UserError
from sdm_jax.files import shown_name
from sdm_jax.sdm.tagging.reading import read_tags
from sdm_jax.sdm.tagging.tags import Tags
from sdm_jax.video.cuts import MarkedFrame, MarkedVideo

if TYPE_CHECKING:
    from sdm_jax.sdm.trained import Encoder

COLUMNS = ("video", "shot", "start_s", "end_s", *Tags._fields)
KEPT_FRAMES = 6  # A shot keeps this many to twice as many of its frames, evenly spaced.
SETTLED = 16  # Once a frame has been repeated this often, its tokens are repeated too.

Row = dict[str, Any]  # by the names in COLUMNS


@dataclasses.dataclass(eq=False)
class Shot:
    """A run of frames with no cut in it.

    Attributes:
        start: Its start in the video, in seconds.
        tokens: The primary and residual token [2, D] of each of its transitions.
        frames: A few of its frames [H, W, 3], to show it by. They are dropped once it is read.
        held: How many repeats of a frame the model was spared after a transition, by its index.
    """

    start: float
    tokens: list[np.ndarray] = dataclasses.field(default_factory=list)
    frames: list[np.ndarray] = dataclasses.field(default_factory=list)
    held: dict[int, int] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(eq=False)
class SplitVideo:
    """A video's shots, or why it has none.

    Attributes:
        path: The video, as it was given.
        shots: Its shots, in order.
        seconds: Its length.
        cuts: The time of each of its cuts.
        aspect: The width of its picture over the height.
        error: What stopped it from being read, if anything did.
    """

    path: Path
    shots: list[Shot] = dataclasses.field(default_factory=list)
    seconds: float = 0.0
    cuts: list[float] = dataclasses.field(default_factory=list)
    aspect: float = 1.0
    error: UserError | None = None

    @property
    def ends(self) -> list[float]:
        """The time at which each shot ends, which is where the next one starts."""
        return [*(shot.start for shot in self.shots[1:]), self.seconds]


def split_videos(
    model: "Encoder",
    paths: Iterable[Path],
    source_fps: float | None = None,
    on_shot: Callable[[SplitVideo, Shot], None] | None = None,
    on_transition: Callable[[], None] | None = None,
    window: int = 0,
) -> Iterator[SplitVideo]:
    """Yields each video with the tokens of its shots, in order. A bad one carries its error.

    Args:
        model: Gives the tokens.
        paths: Video files and folders of images.
        source_fps: The rate of those that state none.
        on_shot: Called once each shot has been read, which is the only time that it has `frames`.
        on_transition: Called for each transition that gets its tokens, to show progress.
        window: The recurrence also restarts for each run of this many frames, unless it is 0.
    """
    fps, size = model.config.features.fps, model.config.features.image_size
    settles = model.model.matching and not window  # A transformer's tokens can drift for ever.
    unfinished: collections.deque[SplitVideo] = collections.deque()

    def decoded(video: SplitVideo) -> Iterator[MarkedFrame]:
        try:
            marked, count = MarkedVideo(video.path, fps, size, source_fps), 0
            for frame in marked:
                count, video.aspect = count + 1, marked.aspect
                yield frame
            video.seconds, video.cuts = marked.seconds, marked.cuts
            if count < 2:
                raise too_short(video.path, fps)
        except UserError as error:
            video.error = error

    def shots(
        videos: Iterable[tuple[SplitVideo, Iterator[MarkedFrame]]],
    ) -> Iterator[tuple[tuple[SplitVideo, Shot], Iterator[np.ndarray]]]:
        for video, marked in videos:
            unfinished.append(video)
            for shot, frames in _by_shot(marked):
                video.shots.append(shot)
                yield (video, shot), _without_holds(shot, frames) if settles else frames
                if on_shot:
                    on_shot(video, shot)
                shot.frames = []
            # A shot that falls between two of the model's frames still ends the one before it.
            unseen = set(video.cuts) - {shot.start for shot in video.shots}
            video.shots = sorted([*video.shots, *map(Shot, unseen)], key=lambda shot: shot.start)

    videos = prefetched((x, decoded(x)) for x in map(SplitVideo, paths))
    with contextlib.closing(videos):
        for (video, shot), motion in model.stream_many(shots(videos), window):
            while unfinished[0] is not video:  # Tokens come in order, so it has all of its own.
                yield unfinished.popleft()
            # The model reads a batch ahead, so a hold has ended before its token arrives.
            shot.tokens += [np.array(motion)] * (1 + shot.held.get(len(shot.tokens), 0))
            if on_transition:
                on_transition()
    yield from unfinished


def too_short(path: Path, fps: float) -> UserError:
    """Returns the error for a video that gives fewer than two frames at the model's rate."""
    return UserError(f"{path}: is too short. A token needs two frames, {1 / fps:g} s apart.")


def check_can_tag(model: "Encoder") -> None:
    """Raises UserError unless the model can turn both of its tokens into motion."""
    if not {"camera", "object"} <= model.probes.keys():
        raise UserError(
            "Tags need a model with camera and object readouts, and this one lacks them. Use the "
            "built-in model, or fit them with `sdm probe`."
        )


def rows_of(model: "Encoder", video: SplitVideo) -> list[Row]:
    """Returns one row of tags for each of a video's shots."""
    fps, matching, rows = model.config.features.fps, model.model.matching, []
    name = shown_name(video.path)
    for i, (shot, end) in enumerate(zip(video.shots, video.ends, strict=True)):
        tokens = np.reshape(shot.tokens, (-1, 2, model.model.width))
        tags = read_tags(tokens[:, 0], tokens[:, 1], model.probes, fps, matching)
        place = dict(video=name, shot=i, start_s=round(shot.start, 3), end_s=round(end, 3))
        rows.append(place | tags._asdict())
    return rows


def _without_holds(shot: Shot, frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Leaves out the repeats of a frame after the first SETTLED, and counts them in `shot.held`."""
    last, repeats = np.empty(0), 0
    for t, frame in enumerate(frames):
        last, repeats = frame, repeats + 1 if np.array_equal(frame, last) else 0
        if repeats <= SETTLED:
            yield frame
        else:
            shot.held[t - 1 - (repeats - SETTLED)] = repeats - SETTLED


def _by_shot(marked: Iterator[MarkedFrame]) -> Iterator[tuple[Shot, Iterator[np.ndarray]]]:
    """Yields each shot with its frames, all of which must be taken before the next shot is."""
    upcoming = next(marked, None)

    def frames(shot: Shot) -> Iterator[np.ndarray]:
        nonlocal upcoming
        count, stride = 0, 1
        while upcoming and (not count or upcoming.cut is None):
            if count % stride == 0:
                shot.frames.append(upcoming.frame)
            if len(shot.frames) == 2 * KEPT_FRAMES:
                shot.frames, stride = shot.frames[::2], 2 * stride
            yield upcoming.frame
            count, upcoming = count + 1, next(marked, None)

    while upcoming:
        shot = Shot(upcoming.cut or 0.0)
        yield shot, frames(shot)
