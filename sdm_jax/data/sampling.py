"""Chooses the clips of each batch. A slot's clip is a pure function of (seed, step, slot)."""

import collections
import itertools
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import grain
import numpy as np

from sdm_jax.data.mix import Stream
from sdm_jax.data.shares import slot_pattern
from sdm_jax.data.store import Table
from sdm_jax.scenes.streaming import Streamed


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
