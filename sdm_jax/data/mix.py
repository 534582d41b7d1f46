"""Chooses the clips of each batch. A slot's clip is a pure function of (seed, step, slot).

Videos and streamed scenes are grouped into streams, each of which fills some of a batch's slots.
"""

import collections
import dataclasses
import itertools
import logging
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import grain
import numpy as np

from sdm_jax.data.shares import slot_pattern
from sdm_jax.data.sources.source import fingerprint
from sdm_jax.data.store import Table
from sdm_jax.errors import UserError
from sdm_jax.labels import Label
from sdm_jax.scenes.streaming import Streamed

NAMED = 10  # The log names at most this many of a source's videos that are too short.

Cuts = Mapping[int, Sequence[int]]  # It gives the frames that begin a new shot, by row of a table.

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Stream:
    """One source's videos of one label that are long enough to give a clip."""

    table: Table | Streamed
    label: Label
    share: Fraction  # This is the fraction of all slots that the stream fills.
    training: np.ndarray | range  # int [V], rows of the table
    held_out: np.ndarray  # int [V], rows of the table
    cuts: Cuts = dataclasses.field(default_factory=dict)  # No clip spans one of these.

    def shots(self, video: int) -> list[range]:
        """Returns the frames of each shot of a video. Without cuts, it is all one shot."""
        if isinstance(self.table, Streamed):
            return [range(self.table.length)]
        return _shots(self.table, self.cuts, video)


def make_streams(
    shares: Mapping[Any, Fraction],
    kinds: Sequence[int],
    frames: int,
    cuts: Mapping[Table, Cuts] | None = None,
) -> list[Stream]:
    """Returns a stream for each source and label that has any weight, sorted by label.

    Args:
        shares: The fraction of a batch that each source's `Table` or `Streamed` fills.
        kinds: The weights by which a labelled source's fraction is divided between the three
            labels.
        frames: The number of frames in a clip. Shorter videos are left out.
        cuts: The cuts that no clip may span, for each table that has any.

    Raises:
        UserError: If a stream would have no video to train on.
    """
    streams = []
    for table, share in shares.items():
        if isinstance(table, Streamed):
            weights = kinds if table.labelled else (0, 0, 1)
            for label in itertools.compress(Label, weights):
                fraction = share * weights[label] / sum(weights)
                streams.append(Stream(table, label, fraction, *table.rows(label)))
            continue
        weights = kinds if (table.labels != Label.UNLABELLED).any() else (0, 0, 1)
        own_cuts = (cuts or {}).get(table, {})
        longest = _longest_shots(table, own_cuts)
        for label, weight in zip(Label, weights, strict=True):
            if not weight:
                continue
            kind = label.name.lower().replace("_", " ")
            if not (table.labels[~table.held_out] == label).any():
                present = [weights[x] * (x in table.labels[~table.held_out]) for x in Label]
                raise UserError(
                    f"config.data.kinds: {table.source!r} has no {kind} video to train on. Give "
                    f"the kinds that it lacks no weight, as in {','.join(map(str, present))}."
                )
            usable = (table.labels == label) & (longest >= frames)
            training = np.flatnonzero(usable & ~table.held_out)
            held_out = np.flatnonzero(usable & table.held_out)
            if not len(training):
                raise UserError(
                    f"config.data.frames: no {kind} training video of {table.source!r} has "
                    f"{frames} frames at {table.store.manifest['fps']:g} fps"
                    f"{' without a cut' if own_cuts else ''}. Lower it, or add longer videos."
                )
            fraction = share * weight / sum(weights)
            streams.append(Stream(table, label, fraction, training, held_out, own_cuts))
    return sorted(streams, key=lambda stream: stream.label)


def describe(
    shares: Mapping[Any, Fraction], cuts: Mapping[Table, Cuts] | None = None
) -> dict[str, dict[str, str]]:
    """Returns each source's fraction of a batch and digests of its data, for a run's record."""
    facts = {t.source: dict(share=str(x), digest=t.digest) for t, x in shares.items()}
    for table, own_cuts in (cuts or {}).items():
        facts[table.source]["cuts"] = fingerprint(sorted(own_cuts.items()))
    return facts


def report(tables: Iterable[Table], frames: int, cuts: Mapping[Table, Cuts] | None = None) -> None:
    """Logs each source's numbers of training and held-out videos, and those that are too short."""
    for table in tables:
        for line in itertools.islice(too_short(table, frames), NAMED):
            log.warning("Skipped %s", line)
        usable = table.frames >= frames
        if (unnamed := (~usable).sum() - NAMED) > 0:
            log.warning("Skipped %d more that are too short; `sdm extract` names all.", unnamed)
        if cuts and table in cuts:
            choppy = usable & (_longest_shots(table, cuts[table]) < frames)
            usable &= ~choppy
            log.info(
                "%s: %d cuts in %d videos; %d videos have no shot as long as a clip",
                *(table.source, sum(map(len, cuts[table].values())), len(cuts[table])),
                choppy.sum(),
            )
        training, held_out = (usable & ~table.held_out).sum(), (usable & table.held_out).sum()
        log.info("%s: %d videos to train on, %d held out", table.source, training, held_out)


def too_short(table: Table, frames: int) -> Iterator[str]:
    """Yields a message for each video that has fewer frames than a clip."""
    fps = table.store.manifest["fps"]
    for video in np.flatnonzero(table.frames < frames):
        yield (
            f"{table.names[video]}: is too short to train on. It gives {table.frames[video]} of "
            f"the {frames} frames in a clip, which span {(frames - 1) / fps:g} s at {fps:g} fps."
        )


def _shots(table: Table, cuts: Cuts, video: int) -> list[range]:
    edges = [0, *cuts.get(video, ()), table.frames[video]]
    return list(itertools.starmap(range, itertools.pairwise(edges)))


def _longest_shots(table: Table, cuts: Cuts) -> np.ndarray:
    """Returns the number of frames in each video's longest shot, int [V]."""
    longest = table.frames.copy()
    for video in cuts:
        longest[video] = max(map(len, _shots(table, cuts, video)))
    return longest


class Window(NamedTuple):
    """Locates a clip by its stream, its video's row in the table, and its frames."""

    stream: Stream
    video: int
    start: int
    gap: int = 1  # from one frame of the clip to the next


class Sampler:
    """Gives the endless order of training clips. Each stream reshuffles its videos every epoch.

    Streamed scenes come in order, since each is new.

    Args:
        streams: The streams to mix, from `make_streams`.
        batch_size: The number of clips in the global batch.
        frames: The number of frames in a clip.
        seed: Seeds the order of the videos and the start of each clip.
    """

    def __init__(self, streams: Sequence[Stream], batch_size: int, frames: int, seed: int) -> None:
        self.batch_size, self.frames = batch_size, frames
        self._pattern = slot_pattern([stream.share for stream in streams], batch_size)
        self.labels = tuple(int(streams[i].label) for i in self._pattern)  # The slots repeat these.
        self._counts: collections.Counter[int] = collections.Counter()
        self._ranks = []  # Each slot's rank counts the earlier slots of its stream in the pattern.
        for i in self._pattern:
            self._ranks.append(self._counts[i])
            self._counts[i] += 1
        self._windows = [self._shuffle(stream, seed) for stream in streams]

    def window(self, step: int, slot: int) -> Window:
        """Returns the clip in a slot of the global batch. Steps count from 0."""
        repeat, position = divmod(step * self.batch_size + slot, len(self._pattern))
        i = self._pattern[position]
        return self._windows[i][repeat * self._counts[i] + self._ranks[position]]

    def _shuffle(self, stream: Stream, seed: int) -> grain.MapDataset:
        """Returns a stream's endless shuffled sequence of clips, each with a random start."""

        def window(video: int, rng: np.random.Generator) -> Window:
            starts = _starts(stream, video, self.frames)
            index = int(rng.integers(sum(map(len, starts))))
            while index >= len(starts[0]):
                index -= len(starts.pop(0))
            return Window(stream, int(video), starts[0][index])

        if isinstance(stream.table, Streamed):
            return grain.MapDataset.source(stream.training).map(lambda row: Window(stream, row, 0))
        own_seed = zlib.crc32(f"{seed} {stream.table.source} {stream.label:d}".encode())
        videos = grain.MapDataset.source(stream.training).seed(own_seed)
        return videos.shuffle().repeat().random_map(window)


def held_out_windows(stream: Stream, frames: int, limit: int) -> list[Window]:
    """Returns up to `limit` held-out clips of a stream that do not overlap.

    They are taken from each video in turn, so that neighbouring clips differ.
    """
    videos = stream.held_out
    if isinstance(stream.table, Table):
        videos = videos[np.argsort(stream.table.fingerprints[videos])]
    videos = videos[:limit]
    starts = [itertools.chain(*(x[::frames] for x in _starts(stream, v, frames))) for v in videos]
    windows = (
        Window(stream, int(video), start)
        for turn in itertools.zip_longest(*starts)
        for video, start in zip(videos, turn, strict=True)
        if start is not None
    )
    return list(itertools.islice(windows, limit))


def _starts(stream: Stream, video: int, frames: int) -> list[range]:
    """Returns the frames at which a clip can start, for each shot of a video."""
    return [range(shot.start, shot.stop - frames + 1) for shot in stream.shots(video)]
