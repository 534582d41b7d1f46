"""Times the data pipeline beside raw `preadv` calls on the same shards, at two sizes of index.

The shards hold a few random clips, which every entry of an index points into. So a large index is
cheap to make, and reads come from the page cache: this times the code and not a disk.
"""

import contextlib
import functools
import os
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from sdm_jax.backbones.backbone import Backbone
from sdm_jax.backbones.shapes import architecture
from sdm_jax.data import manifest, mix, shards
from sdm_jax.data.batch import count_bytes
from sdm_jax.data.projection import Projection
from sdm_jax.data.store import SHARDS, Store, Table
from sdm_jax.performance import timing
from sdm_jax.performance.timing import Job
from sdm_jax.sdm.task import SdmTask
from sdm_jax.training import sharding

SIZES = (18_000, 180_000)  # An index has this many clips. The paper's Kubric set has the second.
SHARD_BYTES = 1e9  # The shards hold far more than a CPU's caches.
BATCHES = 16  # One timing reads this many batches, so that those read ahead count for little.
RAW = "raw"


def bench_pipeline(config: ConfigDict, rounds: int, scratch: Path) -> dict[str, Any]:
    """Measures the pipeline's rate, start-up time and memory, and the rate of raw reads.

    Args:
        config: The config whose batches are read. Its feed is settled.
        rounds: How many times each reader is timed.
        scratch: The folder in which to make a store of random clips.
    """
    backbone = Backbone("none", architecture(config.features), {})
    store = random_store(config, backbone, scratch, SIZES)
    mesh = sharding.make_mesh(config.mesh.fsdp, config.batch_size)

    def start(source: str) -> SdmTask:
        """Does what `train` does between opening a store and asking for a batch."""
        table = Store.open(scratch).table(source)
        assert table.digest
        streams = mix.make_streams({table: Fraction(1)}, config.data.kinds, config.data.frames)
        return SdmTask(config, streams, mesh, backbone)

    def deliver(task: SdmTask, count: int = BATCHES) -> None:
        with contextlib.closing(task.batches(range(count))) as batches:
            for batch in batches:
                jax.block_until_ready(batch)

    rows: dict[str, dict[str, Any]] = {}
    deliver(start(str(SIZES[0])), 1)
    for source in map(str, SIZES):
        began = time.perf_counter()
        deliver(start(source), 1)
        rows[source] = dict(start_s=time.perf_counter() - began)
        with _traced_memory() as peak:
            deliver(start(source))
            rows[source]["peak_bytes"] = peak()

    with ThreadPoolExecutor(config.data.threads) as pool:
        jobs = {RAW: Job(_raw_reader(config, store.table(str(SIZES[0])), pool))}
        jobs[RAW].seconds()
        jobs |= {source: Job(functools.partial(deliver, start(source))) for source in rows}
        seconds = timing.interleave(jobs, rounds)
    for source, row in rows.items():
        row |= timing.rate("clips", BATCHES * config.batch_size, seconds[source])
    medians = {name: statistics.median(x) for name, x in seconds.items()}
    return dict(
        bytes_per_clip=count_bytes(store.fields) * config.data.frames,
        raw=timing.rate("clips", BATCHES * config.batch_size, seconds[RAW]),
        by_clips=rows,
        share_of_raw=medians[RAW] / max(medians[source] for source in rows),
    )


def random_store(
    config: ConfigDict, backbone: Backbone, folder: Path, sizes: Sequence[int]
) -> Store:
    """Makes a store of random clips, with one source for each of `sizes`, named by that size."""
    components, rng = config.features.projection, np.random.default_rng(0)
    unused = Projection(*(np.zeros(1, np.float32),) * 2) if components else None
    store = manifest.create(folder, manifest.describe(config, backbone), unused)
    record = {
        part: [np.frombuffer(rng.bytes(count_bytes(x)), np.uint8) for x in fields]
        for part, fields in store.layout.items()
    }
    stored = folder / str(sizes[0]) / SHARDS
    count = int(np.clip(SHARD_BYTES / count_bytes(store.fields) / config.data.frames, 3, sizes[0]))
    with shards.writing(stored) as writer:
        for key in (f"{i:016x}" for i in range(count)):
            for _ in range(config.data.frames):
                writer.append(key, record)
            writer.keep(key)
        writer.commit()
    videos = [(key, *place) for key, place in shards.scan(stored).items()]
    for size in sizes:
        rows = [(f"train/{i:07d}", i % 3, False, *videos[i % count]) for i in range(size)]
        columns = [np.array(column) for column in zip(*rows, strict=True)]
        table = Table(store, str(size), np.array(""), *columns)
        table.save()
        if size != sizes[0]:
            (folder / str(size) / SHARDS).symlink_to(stored.resolve())
    return store


def _raw_reader(config: ConfigDict, table: Table, pool: Executor) -> Callable[[], None]:
    """Returns a function that reads as many random clips as the pipeline does in one timing.

    It uses as many threads, and reads into one batch's buffer.
    """
    record = count_bytes(table.store.fields) + shards.CHECKSUM_BYTES
    buffer = np.empty((config.batch_size, config.data.frames * record), np.uint8)
    part, rng = next(iter(table.store.layout)), np.random.default_rng(0)

    def read(slot: int, video: int) -> None:
        with table.path(table.shards[video], part).open("rb", buffering=0) as file:
            os.preadv(file.fileno(), [buffer[slot].data], int(table.rows[video]) * record)

    def read_batches() -> None:
        slots = np.tile(np.arange(config.batch_size), BATCHES)
        list(pool.map(read, slots, rng.integers(len(table), size=len(slots))))

    return read_batches


@contextlib.contextmanager
def _traced_memory() -> Iterator[Callable[[], int]]:
    """Traces Python's allocations, and yields a function that returns their peak in bytes."""
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
