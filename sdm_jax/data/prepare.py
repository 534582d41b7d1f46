"""Brings a config's feature store up to date with its sources."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from ml_collections import ConfigDict

from sdm_jax.backbones.backbone import Backbone
from sdm_jax.backbones.loading import load_backbone
from sdm_jax.data import holdout, manifest, shards, stored_cuts
from sdm_jax.data.batch import count_bytes
from sdm_jax.data.extract import extract_videos
from sdm_jax.data.feeds import AUTO, frame_bytes, store_folder
from sdm_jax.data.projection import Projection
from sdm_jax.data.sources.source import Source, Video
from sdm_jax.data.store import SHARDS, Store, Table, layout
from sdm_jax.errors import UserError
from sdm_jax.files import named_errors

SMALL_BYTES = 20e9  # Training extracts up to this much itself. A larger job is started by hand.

log = logging.getLogger(__name__)


def open_backbone(config: ConfigDict) -> Backbone:
    """Loads the config's backbone, with its blocks, dtype and brightness channels."""
    features = config.features
    backbone = load_backbone(features.backbone, features.blocks)
    backbone = backbone if features.dtype == AUTO else backbone.with_dtype(features.dtype)
    return backbone.with_brightness(features.get("brightness", 0))


def feature_bytes(
    config: ConfigDict, sources: Sequence[Source], backbone: Backbone
) -> Iterator[float]:
    """Yields an estimate of the size of each source's features."""
    frame = frame_bytes(config, backbone.vit)
    return (frame * source.expected_frames(config.features.fps) for source in sources)


def prepare(
    config: ConfigDict,
    sources: Sequence[Source],
    backbone: Backbone | None,
    projection: Projection | None = None,
    command: str = "sdm extract",
) -> Store:
    """Returns the config's store, after any small extraction that it needs.

    A store that is up to date is only read.

    Args:
        config: Names the store and its features.
        sources: The sources that the store must hold.
        backbone: Gives the features. It is None for a model that reads the frames themselves.
        projection: A trained model's projection, which the store must then have.
        command: What the user is told to run if the job is large.

    Raises:
        UserError: If a source lacks more than `SMALL_BYTES`, or the store holds other features.
    """
    folder, wanted = store_folder(config), manifest.describe(config, backbone)
    store = manifest.open_matching(folder, wanted, projection)
    stale = [x for x in sources if not is_current(store, x, stored_cuts.are_wanted(config, x))]
    for source in stale:
        _refuse_large(folder, wanted, source, command)
    if stale:
        for line in extract(config, stale, backbone, projection):
            log.warning("Skipped %s", line)
    return Store.open(folder)


def extract(
    config: ConfigDict,
    sources: Sequence[Source],
    backbone: Backbone | None,
    projection: Projection | None = None,
    worker: int = 0,
    workers: int = 1,
) -> list[str]:
    """Extracts this worker's part of the videos that the store lacks.

    A source's index is written by a worker that finds no videos left for the others to do.

    Args:
        config: Names the store and its features.
        sources: The sources to extract.
        backbone: Gives the features. It is None for a model that reads the frames themselves.
        projection: A trained model's projection, which the store must then have.
        worker: This process's index, from 0.
        workers: The number of processes that divide the videos between them.

    Returns:
        A message for each video that could not be read.
    """
    folder, wanted = store_folder(config), manifest.describe(config, backbone)
    manifest.open_matching(folder, wanted)
    listed = [(source, source.videos()) for source in sources]  # Bad input stops here.
    for source in sources:
        source.check(backbone)

    def own(videos: Sequence[Video]) -> list[Video]:
        return [video for video in videos if int(video.fingerprint, 16) % workers == worker]

    with named_errors(folder, "config.data.root"), contextlib.ExitStack() as whole_job:
        # A lone worker holds the lock throughout, so that a second `train` or `extract` waits and
        # repeats nothing. Several workers hold it only around the files that they share.
        if workers == 1:
            whole_job.enter_context(_writing(folder))
        locked = contextlib.nullcontext if workers == 1 else functools.partial(_writing, folder)
        for source, videos in listed:
            if mine := _pending(folder / source.name, own(videos)):
                source.provide(mine.values())
                holdout.save_looks(folder / source.name, mine.values())  # The workers share this.
        with locked():
            store = manifest.open_matching(folder, wanted, projection)
            listed = [
                (source, holdout.with_splits(config, folder / source.name, videos))
                for source, videos in listed
            ]
            if store is None:
                fitted = projection or manifest.fit_projection(wanted, backbone, listed)
                store = manifest.create(folder, wanted, fitted)
                manifest.open_matching(folder, wanted, projection)  # Another host may have made it.
        lines = []
        for source, videos in listed:
            shards.sweep(folder / source.name / SHARDS)
            cuts = stored_cuts.are_wanted(config, source)
            mine = _pending(folder / source.name, own(videos), cuts)
            failures = extract_videos(store, source.name, mine, backbone, cuts) if mine else {}
            with locked():
                _index(store, source, videos, failures, cuts)
            for video in videos:
                if cause := failures.get(video.fingerprint):
                    is_a_copy = mine[video.fingerprint] is not video
                    lines.append(f"{video.name}: is a copy of {cause}" if is_a_copy else cause)
        return lines


def is_current(store: Store | None, source: Source, cuts: bool = False) -> bool:
    """Returns whether the store holds the source's videos as they are now, and any `cuts`."""
    if store is None or not store.has(source.name):
        return False
    table = store.table(source.name)
    if cuts and set(table.fingerprints) - stored_cuts.read(store.folder / source.name).keys():
        return False
    return table.stamp == source.stamp


def _finished(folder: Path, cuts: bool) -> dict[str, shards.Place]:
    """Returns the videos in a source's folder that are stored, with any `cuts`, by fingerprint."""
    places = shards.scan(folder / SHARDS)
    searched = stored_cuts.read(folder) if cuts else places
    return {key: place for key, place in places.items() if key in searched}


def _pending(folder: Path, videos: Sequence[Video], cuts: bool = False) -> dict[str, Video]:
    """Returns those of the videos that are not finished, by fingerprint."""
    done = _finished(folder, cuts)
    return {video.fingerprint: video for video in videos if video.fingerprint not in done}


def _refuse_large(folder: Path, wanted: dict[str, Any], source: Source, command: str) -> None:
    videos = source.videos()
    count = len(_pending(folder / source.name, videos))
    training_fields = next(iter(layout(wanted).values()))
    frames = source.expected_frames(wanted["fps"]) * count / len(videos) if count else 0
    size = frames * count_bytes(training_fields[0])
    if size > SMALL_BYTES:
        raise UserError(
            f"{folder}: lacks {count:,} videos of {source.name!r}, about {size / 1e9:,.0f} GB. "
            f"Run `{command}` with the same config, or choose less data."
        )


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    """Holds the store's lock, to spare other processes repeated work.

    The store stays correct without the lock, as it must where a lock holds only within one host.
    """
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / "lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        log.info("Waiting for another process that is writing %s", folder)
        lock.acquire()
    except (OSError, NotImplementedError):
        pass  # The file system has no locks. If it cannot be written, the first write says so.
    try:
        yield
    finally:
        lock.release()


def _index(
    store: Store, source: Source, videos: list[Video], failures: dict[str, str], cuts: bool
) -> None:
    """Writes the source's table, unless other workers still have videos to extract."""
    places = _finished(store.folder / source.name, cuts)
    if left := {video.fingerprint for video in videos} - places.keys() - failures.keys():
        log.info("%s: %d videos are left to other workers.", source.name, len(left))
        return
    stored = sorted((v for v in videos if v.fingerprint in places), key=lambda video: video.name)
    if not stored:
        raise UserError(
            f"None of the {len(videos)} videos of {source.name!r} can be read. The first: "
            + failures[videos[0].fingerprint]
        )
    rows = [(v.name, v.label, v.held_out, v.fingerprint, *places[v.fingerprint]) for v in stored]
    columns = map(np.array, zip(*rows, strict=True))
    Table(store, source.name, np.array(source.stamp), *columns).save()
