"""Times what needs the data libraries: the pipeline, extraction, training and each feed.

Stores hold a few random clips, which every entry of an index points into. So a large index is cheap
to make, and reads come from the page cache: this times the code and not a disk.
"""

import contextlib
import copy
import functools
import itertools
import os
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from sdm_jax.backbones.backbone import Backbone
from sdm_jax.data import manifest, mix, pipeline, prepare, shards
from sdm_jax.data.batch import count_bytes
from sdm_jax.data.feeds import store_folder
from sdm_jax.data.projection import Projection
from sdm_jax.data.shares import STREAMED, planned_labels
from sdm_jax.data.sources import registry
from sdm_jax.data.store import SHARDS, Store, Table
from sdm_jax.labels import Label
from sdm_jax.performance import timing
from sdm_jax.performance.timing import Job
from sdm_jax.sdm.task import SdmTask
from sdm_jax.sdm.workload import SdmWorkload, architecture
from sdm_jax.training import sharding
from sdm_jax.training.metrics import read_metrics
from sdm_jax.training.workload import RunningStep

SIZES = (18_000, 180_000)  # An index has this many clips. The paper's Kubric set has the second.
SHARD_BYTES = 1e9  # The shards hold far more than a CPU's caches.
BATCHES = 16  # One timing reads this many batches, so that those read ahead count for little.
RAW = "raw"

CPU_CLIPS, ACCELERATOR_CLIPS = 8, 512
CPU_STEPS, ACCELERATOR_STEPS = 1, 20  # One timing covers this many steps.


def bench_pipeline(config: ConfigDict, rounds: int, scratch: Path) -> dict[str, Any]:
    """Measures the pipeline's rate, start-up time and memory, and the rate of raw reads.

    Args:
        config: The config whose batches are read. Its feed is settled.
        rounds: How many times each reader is timed.
        scratch: The folder in which to make a store of random clips.
    """
    backbone = Backbone("none", architecture(config.features), {})
    store = random_store(config, backbone, scratch / "pipeline", SIZES)
    mesh = sharding.make_mesh(config.mesh.fsdp, config.batch_size)

    def start(source: str) -> SdmTask:
        """Does what `train` does between opening a store and asking for a batch."""
        table = Store.open(store.folder).table(source)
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
        tracemalloc.start()
        deliver(start(source))
        rows[source]["peak_bytes"] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()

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
    with contextlib.closing(shards.Writer(stored)) as writer:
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


def bench_extraction(config: ConfigDict, rounds: int, scratch: Path) -> dict[str, Any]:
    """Measures frames per second from clip files to committed shards, in a new store each round."""
    config = _ray_cast_config(config, scratch)
    sources, backbone = registry.training_sources(config), prepare.open_backbone(config)
    prepare.extract(config, sources, backbone)  # This untimed run renders and compiles.
    store, names = Store.open(store_folder(config)), itertools.count()

    def extract() -> None:
        config.data.store = f"timed-{next(names)}"
        prepare.extract(config, sources, backbone, store.projection)

    seconds = [timing.Job(extract).seconds() for _ in range(rounds)]
    return timing.rate("frames", int(store.table("synthetic").frames.sum()), seconds)


def bench_training(config: ConfigDict, rounds: int, scratch: Path) -> dict[str, Any]:
    """Trains, and returns the clips per second and the fraction of time spent waiting for data.

    Both come from the rows that the run logs, without those of compiling and of warming up.
    """
    from sdm_jax.training.run import train  # It alone needs the libraries for checkpoints.

    config, steps = _ray_cast_config(config, scratch), _steps()
    total = (rounds + 1) * steps
    config.update(steps=total, log_every=steps, eval_every=total, checkpoint_every=total)
    config.update(profile_steps=(), wandb="")
    train(config, scratch / "run")
    rows = read_metrics(scratch / "run")[-rounds:]
    seconds = [config.batch_size / row["clips_per_s"] for row in rows]
    waited = sum(row["data_wait"] for row in rows) / sum(seconds)
    return timing.rate("clips", config.batch_size, seconds) | dict(data_wait_share=waited)


def _steps() -> int:
    return CPU_STEPS if jax.default_backend() == "cpu" else ACCELERATOR_STEPS


def _ray_cast_config(config: ConfigDict, scratch: Path) -> ConfigDict:
    """Copies a config so that all clips are ray-cast, with the same labels in the same slots."""
    labels, config = planned_labels(config), copy.deepcopy(config)
    config.data.update(root=str(scratch / "data"), mix="synthetic", videos="", stream=False)
    config.data.kinds = tuple(labels.count(label) for label in Label)
    clips = CPU_CLIPS if jax.default_backend() == "cpu" else ACCELERATOR_CLIPS
    config.data.synthetic.update(clips=clips, validation_clips=0, frames=config.data.frames)
    return config


def time_copy(workload: SdmWorkload, rounds: int) -> dict[str, float]:
    """Returns the bytes per second at which one device gets its features, whole and in pieces."""
    batch = workload.changed({"data.feed": "features"}).shapes[1]
    size = count_bytes(batch) // workload.mesh.size
    # A CPU would take aligned memory without a copy.
    host = np.ones(size + 1, np.uint8)[1:]
    pieces = np.array_split(host, -(-size // int(pipeline.PIECE_BYTES)))

    def put(x: np.ndarray) -> None:
        jax.device_put(x, jax.local_devices()[0]).block_until_ready()

    with ThreadPoolExecutor(workload.config.data.threads) as pool:
        jobs = dict(whole=Job(lambda: put(host)), in_pieces=Job(lambda: [*pool.map(put, pieces)]))
        seconds = timing.warm_up_and_interleave(jobs, rounds)
    return {name: size / statistics.median(x) for name, x in seconds.items()}


def time_feeds(step: RunningStep, options: dict[str, Any], rounds: int) -> dict[str, Any]:
    """Times steps on batches from the pipeline, beside the same steps on one fixed batch.

    Stored clips are random, and come from the page cache.

    Args:
        step: The compiled step of one feed. That of the other is compiled here.
        options: The values of XLA's flags that it was compiled with.
        rounds: How many times each is timed.

    Returns:
        For each feed, the `clips_per_s` and the `step_clips_per_s` on all devices.
    """
    config, rows = step.workload.config, {}
    for feed in ("features",) if config.features.projection else ("features", "frames"):
        own = step
        if feed != config.data.feed:
            own = RunningStep(step.workload.changed({"data.feed": feed}), options)
        workload: Any = own.workload
        backbone = Backbone("none", workload.learner.vit, {})
        with tempfile.TemporaryDirectory(prefix="sdm-tune-") as scratch:
            size = 3 * config.batch_size
            store = random_store(workload.config, backbone, Path(scratch), [size])
            rows[feed] = _time_feed(own, [store.table(str(size))], backbone, rounds)
        if feed == "frames" and config.data.stream:
            scenes = [workload.streamed(name) for name in STREAMED]
            rows["streamed scenes"] = _time_feed(own, scenes, backbone, rounds)
    return rows


def _time_feed(
    step: RunningStep, tables: list[Any], backbone: Backbone, rounds: int
) -> dict[str, float]:
    config, mesh = copy.deepcopy(step.workload.config), step.workload.mesh
    shares = dict.fromkeys(tables, Fraction(1, len(tables)))
    streams = mix.make_streams(shares, config.data.kinds, config.data.frames)
    count = _steps()
    batches = SdmTask(config, streams, mesh, backbone).batches(range(2**31))

    def steps(fed: bool) -> None:
        for _ in range(count):
            step(next(batches) if fed else None)

    with contextlib.closing(batches):
        names = dict(clips_per_s=True, step_clips_per_s=False)
        jobs = {name: Job(functools.partial(steps, fed), step.wait) for name, fed in names.items()}
        seconds = timing.warm_up_and_interleave(jobs, rounds)
    step.release()
    return {name: count * config.batch_size / statistics.median(x) for name, x in seconds.items()}


PARTS = dict(pipeline=bench_pipeline, extraction=bench_extraction, training=bench_training)
