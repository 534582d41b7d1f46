"""Keeps the descriptors of videos in one SQLite file, so that no video is described twice."""

import contextlib
import logging
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import safetensors.numpy
from tqdm import tqdm

from sdm_jax.data.sources.source import fingerprint
from sdm_jax.errors import UserError, printable
from sdm_jax.evaluation.labels.descriptors import Described, Outcome
from sdm_jax.sdm.trained import Encoder
from sdm_jax.video.images import list_images

FORMAT_VERSION = 1  # It is part of every key, so entries of other versions are never read.

Describe = Callable[[Encoder, Iterable[Path], float | None], Iterator[Outcome]]

log = logging.getLogger(__name__)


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
