"""Describes whole videos, by a model's tokens or by its frozen backbone, and caches the results.

Axes: T frames, S transitions, C channels, D a descriptor's width.
"""

import contextlib
import itertools
import logging
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from tqdm import tqdm

from sdm_jax.data.extract import CPU_BATCH
from sdm_jax.data.prefetching import prefetched
from sdm_jax.data.sources.source import fingerprint
from sdm_jax.errors import UserError, printable
from sdm_jax.sdm.readout import check_finite
from sdm_jax.sdm.trained import Encoder
from sdm_jax.tagging.shots import Video, read_videos
from sdm_jax.video import looks
from sdm_jax.video.cuts import MarkedVideo
from sdm_jax.video.images import list_images

FORMAT_VERSION = 3  # It is part of every key, so a cache's older entries are never read.
TOKENS = ("primary", "residual", "both")
BASELINES = ("cls_concat", "cls_diff", "mean_concat", "mean_diff")

Described = dict[str, np.ndarray]  # These are one video's descriptors [D] by name.
Outcome = tuple[Path, Described | UserError]
Describe = Callable[[Encoder, Iterable[Path], float | None], Iterator[Outcome]]

log = logging.getLogger(__name__)


def by_tokens(model: Encoder, videos: Iterable[Path], rate: float | None) -> Iterator[Outcome]:
    """Yields each video with its descriptors in TOKENS, or with the reason that it has none.

    Transitions across cuts are left out. `rate` is that of videos that state none.
    """
    for video in read_videos(model, map(Video, videos), rate):
        if video.error or not (within := np.isnan(video.arrays["cuts"])).any():
            yield video.path, video.error or _only_cuts(video.path)
            continue
        primary, residual = (over_time(video.arrays[x][within]) for x in ("primary", "residual"))
        yield video.path, dict(primary=primary, residual=residual, both=np.r_[primary, residual])


def by_backbone(model: Encoder, videos: Iterable[Path], rate: float | None) -> Iterator[Outcome]:
    """Does the same for BASELINES."""
    backbone, features = model.backbone, model.config.features
    fps, size = features.fps, features.image_size
    channels = backbone.channels - backbone.vit.extra_channels
    last_block = slice(channels - channels // len(backbone.blocks), channels)

    @jax.jit
    def pool(params: Any, frames: np.ndarray) -> jax.Array:
        patches, cls = backbone.apply(params, frames)
        return jax.numpy.stack([cls[:, last_block], patches.mean(axis=1)[:, last_block]], axis=1)

    def describe(path: Path, marked: Iterator[Any]) -> Described:
        pooled, joined = [], []
        while chunk := list(itertools.islice(marked, CPU_BATCH)):
            frames = [x.frame for x in chunk]
            padded = np.stack(frames + frames[-1:] * (CPU_BATCH - len(frames)))
            pooled.append(np.asarray(pool(backbone.params, padded))[: len(frames)])
            joined += [x.cut is None for x in chunk]
        if not any(joined[1:]):
            raise _only_cuts(path)
        described = {}
        for name, x in zip(("cls", "mean"), np.concatenate(pooled).swapaxes(0, 1), strict=True):
            earlier, later = x[:-1][joined[1:]], x[1:][joined[1:]]  # [S, C]
            described[f"{name}_concat"] = np.r_[earlier.mean(axis=0), later.mean(axis=0)]
            described[f"{name}_diff"] = over_time(later - earlier)
        return described

    decoded = ((path, MarkedVideo(path, fps, size, rate).pictures()) for path in videos)
    with contextlib.closing(prefetched(decoded)) as ahead:
        for path, marked in ahead:
            try:
                yield path, describe(path, marked)
            except UserError as error:
                yield path, error


def by_looks(model: Encoder, videos: Iterable[Path], rate: float | None) -> Iterator[Outcome]:
    """Does the same for the thumbnails by which copies are found, as the fields of `Looks`."""
    for path in videos:
        try:
            yield path, looks.of_video(path)._asdict()
        except UserError as error:
            yield path, error


def over_time(values: np.ndarray) -> np.ndarray:
    """Reduces values [S, C] to their mean and their mean size, [2 C].

    A linear probe needs the sizes to tell how much moves, whichever way it goes.
    """
    check_finite(values)
    return np.r_[values.mean(axis=0), np.abs(values).mean(axis=0)]


def _only_cuts(path: Path) -> UserError:
    return UserError(f"{path}: has no two frames in one shot. Give a longer video.")


def described(
    cache: Path, describe: Describe, model: Encoder, videos: Sequence[Path], rate: float | None
) -> Iterator[tuple[Path, Described]]:
    """Yields each readable video with its descriptors, in order, and logs the other videos.

    Args:
        cache: The SQLite file, which is made if it is missing.
        describe: `by_tokens`, `by_backbone` or `by_looks`, for videos that are new or changed.
        model: The model to describe them with.
        videos: Video files and folders of images.
        rate: The frame rate of those that state none.
    """
    method = describe.__name__
    keys = {x: fingerprint(FORMAT_VERSION, method, model.digest, rate, _stamp(x)) for x in videos}
    try:
        with contextlib.closing(sqlite3.connect(cache, isolation_level=None)) as base:
            base.execute("CREATE TABLE IF NOT EXISTS videos (key TEXT PRIMARY KEY, arrays BLOB)")
            known = {key for (key,) in base.execute("SELECT key FROM videos")}
            new = [video for video in videos if keys[video] not in known]
            title = f"Describing {method.replace('_', ' ')}"
            outcomes = describe(model, new, rate) if new else ()
            bar = tqdm(outcomes, title, len(new), unit="video", mininterval=1, disable=not new)
            for video, found in bar:
                if isinstance(found, UserError):
                    log.error("Skipped %s", printable(str(found)))
                else:
                    row = keys[video], safetensors.numpy.save(found)
                    base.execute("INSERT OR REPLACE INTO videos VALUES (?, ?)", row)
            for video, key in keys.items():
                for (arrays,) in base.execute("SELECT arrays FROM videos WHERE key = ?", [key]):
                    yield video, safetensors.numpy.load(arrays)
    except (sqlite3.Error, safetensors.SafetensorError) as error:
        raise UserError(
            f"{cache}: {error}. Check that there is room and that you may write there, or delete "
            "this file, which is only a cache."
        ) from error


def _stamp(video: Path) -> list[object]:
    """Returns the video's place, and the sizes and times of change of its files."""
    try:
        stats = [x.stat() for x in (list_images(video) if video.is_dir() else [video])]
        return [str(video.resolve()), *((x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in stats)]
    except (OSError, UserError):  # Reading it fails too, and that error gives the cause.
        return [str(video)]
