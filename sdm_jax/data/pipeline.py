"""Streams batches from the store. A slot's clip is a pure function of (seed, step, slot)."""

import collections
import contextlib
import itertools
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import NamedTuple

import grain
import numpy as np

from sdm_jax.data.batch import AnyBatch, Batch, FrameBatch
from sdm_jax.data.buffers import Buffers
from sdm_jax.data.mix import Stream
from sdm_jax.data.shares import slot_pattern

PREFETCH = 2  # This many batches wait on the device.


class Window(NamedTuple):
    """Locates a clip by its stream, its video's row in the table, and its first frame."""

    stream: Stream
    video: int
    start: int


class Sampler:
    """Gives the endless order of training clips. Each stream reshuffles its videos every epoch.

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

        own_seed = zlib.crc32(f"{seed} {stream.table.source} {stream.label:d}".encode())
        videos = grain.MapDataset.source(stream.training).seed(own_seed)
        return videos.shuffle().repeat().random_map(window)


def held_out_windows(stream: Stream, frames: int, limit: int) -> list[Window]:
    """Returns up to `limit` held-out clips of a stream that do not overlap.

    They are taken from each video in turn, so that neighbouring clips differ.
    """
    videos = stream.held_out[np.argsort(stream.table.fingerprints[stream.held_out])][:limit]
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


def read_batch(
    windows: Sequence[Window],
    frames: int,
    pool: Executor | None = None,
    empty: Callable[..., np.ndarray] = np.empty,
) -> AnyBatch:
    """Reads clips from the store into one batch on the host.

    Args:
        windows: The clips to read.
        frames: The number of frames in a clip.
        pool: Reads the clips in parallel, if it is given.
        empty: Allocates the batch's arrays, as `np.empty` does.
    """
    store = windows[0].stream.table.store
    arrays = [empty((len(windows), frames, *x.shape), x.dtype) for x in store.fields]

    def fill(row: int) -> None:
        stream, video, start = windows[row]
        stream.table.read_into(video, start, *(array[row] for array in arrays))

    list((pool.map if pool else map)(fill, range(len(windows))))
    labels = np.array([window.stream.label for window in windows], np.int32)
    batch_type = FrameBatch if store.manifest["feed"] == "frames" else Batch
    return batch_type._make([*arrays, labels])


def stream_batches(
    windows_of: Callable[[int], Sequence[Window]],
    steps: range,
    frames: int,
    place: Callable[[AnyBatch], AnyBatch],
    threads: int,
) -> Generator[AnyBatch]:
    """Yields the batch of each step, reading ahead in the background.

    Args:
        windows_of: Gives the clips of a step.
        steps: The steps to read.
        frames: The number of frames in a clip.
        place: Puts a batch on the device.
        threads: The number of threads that read clips.
    """
    empty = Buffers().empty
    with _pool(threads) as pool:
        dataset = grain.MapDataset.source(steps).map(windows_of)
        batches = dataset.map(lambda windows: place(read_batch(windows, frames, pool, empty)))
        options = grain.ReadOptions(num_threads=PREFETCH, prefetch_buffer_size=PREFETCH)
        with contextlib.closing(iter(batches.to_iter_dataset(options))) as iterator:
            yield from iterator


@contextlib.contextmanager
def _pool(threads: int) -> Iterator[Executor | None]:
    with ThreadPoolExecutor(threads) as pool:
        yield pool if threads > 1 else None
