"""Brings batches to the devices: it reads stored clips and renders streamed ones, ahead of time.

A device's clips travel in pieces, each on a thread of its own, and are joined on the device.
"""

import collections
import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

import grain
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from sdm_jax.data.batch import AnyBatch, Batch, FrameBatch
from sdm_jax.data.mix import Window
from sdm_jax.scenes.streaming import Streamed, drawing_pool

PREFETCH = 2  # This many batches wait on the device.
# One thread copies to a GPU at a fraction of the link's speed, so larger pieces are split. A CPU
# takes the host's memory as it is, and gets one piece.
PIECE_BYTES = 48e6
MANY_CLIPS = 4_096  # Fewer scenes are sampled sooner than new processes would start.

Piece = tuple[list[int], Future]  # some of a device's rows, and their arrays on that device

ALIGNMENT = 64  # A CPU device takes an array that is aligned to this many bytes without a copy.


class Buffers:
    """A pool of aligned host memory."""

    def __init__(self) -> None:
        self._free: dict[int, list[np.ndarray]] = collections.defaultdict(list)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Allocates like `np.empty`. The memory is reused once no view or device needs it."""
        size = math.prod(shape) * dtype.itemsize
        try:
            block = self._free[size].pop()
        except IndexError:
            block = np.empty(size + ALIGNMENT, np.uint8)
        offset = -block.ctypes.data % ALIGNMENT
        # Going through a memoryview makes every view keep `flat` alive, and not only `block`.
        flat = np.frombuffer(block.data, dtype, math.prod(shape), offset)
        weakref.finalize(flat, self._free[size].append, block)
        return flat.reshape(shape)


def stream_batches(
    window: Callable[[int, int], Window],
    steps: range,
    shape: tuple[int, int],
    sharding: Sharding,
    threads: int,
    finish: Callable[[AnyBatch], Any] = lambda batch: batch,
    buffers: Buffers | None = None,
) -> Generator[Any]:
    """Yields the global batch of each step, of which this host loads only its devices' clips.

    Args:
        window: Gives the clip of a step and a slot.
        steps: The steps to load.
        shape: The number of clips in the global batch, and of frames in a clip.
        sharding: Divides the clips between the devices.
        threads: The number of threads that read clips, and of processes that sample scenes for
            an accelerator.
        finish: Turns a batch into what is yielded. It runs in the background too.
        buffers: Host memory to reuse from one call to the next.
    """
    clips, frames = shape
    slots: Any = sharding.addressable_devices_indices_map((clips,))
    with contextlib.ExitStack() as stack:
        on_a_cpu = is_cpu(next(iter(slots)))
        hurried = not on_a_cpu and len(steps) * clips >= MANY_CLIPS
        # Processes start only when they are first given work.
        drawing = stack.enter_context(drawing_pool(threads)) if hurried else None
        reading, copying = (stack.enter_context(ThreadPoolExecutor(threads)) for _ in range(2))
        most_bytes = np.inf if on_a_cpu else PIECE_BYTES
        loader = _Loader(frames, most_bytes, buffers or Buffers(), reading, copying, drawing)

        def whole(*parts: jax.Array) -> jax.Array:
            full = (clips, *parts[0].shape[1:])
            return jax.make_array_from_single_device_arrays(full, sharding, list(parts))

        def load(step: int) -> Any:
            started = [
                loader.start([window(step, slot) for slot in range(clips)[own]], device)
                for device, (own,) in slots.items()
            ]
            return finish(jax.tree.map(whole, *map(_joined, started)))

        options = grain.ReadOptions(num_threads=PREFETCH, prefetch_buffer_size=PREFETCH)
        batches = grain.MapDataset.source(steps).map(load).to_iter_dataset(options)
        yield from stack.enter_context(contextlib.closing(iter(batches)))


def is_cpu(device: Any) -> bool:
    return device.platform == "cpu"


def read_batch(
    windows: Sequence[Window],
    frames: int,
    pool: Executor | None = None,
    empty: Callable[..., np.ndarray] = np.empty,
) -> AnyBatch:
    """Reads stored clips into one batch on the host.

    Args:
        windows: The clips to read.
        frames: The number of frames in a clip.
        pool: Reads the clips in parallel, if it is given.
        empty: Allocates the batch's arrays, as `np.empty` does.
    """
    tables: list[Any] = [window.stream.table for window in windows]
    store = tables[0].store
    arrays = [empty((len(windows), frames, *x.shape), x.dtype) for x in store.fields]

    def fill(row: int) -> None:
        _, video, start, gap = windows[row]
        run = frames if gap == 1 else 1
        for t in range(0, frames, run):
            tables[row].read_into(video, start + gap * t, *(x[row, t : t + run] for x in arrays))

    list((pool.map if pool else map)(fill, range(len(windows))))
    batch_type = FrameBatch if store.manifest["feed"] == "frames" else Batch
    return batch_type._make([*arrays, _labels(windows)])


@dataclasses.dataclass
class _Loader:
    """Starts to bring clips to a device, in pieces of stored clips or of one split's scenes."""

    frames: int
    most_bytes: float  # of a piece
    buffers: Buffers
    reading: Executor
    copying: Executor
    drawing: Executor | None

    def start(self, windows: Sequence[Window], device: Any) -> list[Piece]:
        groups: dict[Any, list[int]] = collections.defaultdict(list)
        stored_bytes = 0
        for row, (stream, video, *_) in enumerate(windows):
            if isinstance(table := stream.table, Streamed):
                groups[table, table.locate(video)[0]].append(row)
            else:
                groups[int(stored_bytes // self.most_bytes)].append(row)
                stored_bytes += self.frames * table.store.frame_bytes
        pieces = []
        for key, rows in groups.items():
            load = self._read if isinstance(key, int) else functools.partial(self._render, *key)
            pieces.append((rows, self.copying.submit(load, [windows[i] for i in rows], device)))
        return pieces

    def _read(self, windows: Sequence[Window], device: Any) -> AnyBatch:
        return jax.device_put(
            read_batch(windows, self.frames, self.reading, self.buffers.empty), device
        )

    def _render(
        self, source: Streamed, split: str, windows: Sequence[Window], device: Any
    ) -> FrameBatch:
        indices = [source.locate(x.video)[1] for x in windows]
        times = [x.start + x.gap * np.arange(self.frames) for x in windows]
        draw = functools.partial(source.draw, split)
        scenes = list((self.drawing.map if self.drawing else map)(draw, indices, times))
        labels = jax.device_put(_labels(windows), device)
        return FrameBatch(source.render(split, scenes, device), labels)


def _labels(windows: Sequence[Window]) -> np.ndarray:
    return np.array([window.stream.label for window in windows], np.int32)


def _joined(pieces: Sequence[Piece]) -> AnyBatch:
    """Waits for a device's pieces, and puts their clips in order."""
    parts = [future.result() for _, future in pieces]
    if len(parts) == 1:
        return parts[0]
    return _in_order(parts, np.argsort(np.concatenate([rows for rows, _ in pieces])))


@jax.jit
def _in_order(parts: Sequence[AnyBatch], order: jax.Array) -> AnyBatch:
    return jax.tree.map(lambda *x: jnp.concatenate(x)[order], *parts)
