"""Recognises copies of test videos among the user's own, by their bytes or by what they show."""

import contextlib
import io
import json
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from sdm_jax.data.sources.source import fingerprint, fingerprint_files
from sdm_jax.errors import UserError
from sdm_jax.files import write_atomically
from sdm_jax.video import looks, notices
from sdm_jax.video.images import read_image

FORMAT_VERSION = 1  # It is part of the names of the cache's files, so no other version reads them.
SOUGHT = 8  # This many pictures of each test video are sought, so a quarter of one is enough.


def copies(
    videos: Iterable[tuple[Path, list[Path]]], tests: Sequence[Sequence[Path]], root: Path
) -> set[Path]:
    """Returns the videos that are test videos, or that share footage with one.

    Args:
        videos: The path and the files of each of the user's videos.
        tests: The files of each test video.
        root: `data.root`, under which the answers are kept, so that no video is decoded twice.
    """
    if not tests:
        return set()
    files = dict(videos)
    keys = dict(zip(files, _each(fingerprint_files, list(files.values())), strict=True))
    name = fingerprint(FORMAT_VERSION, [(str(x[0]), _count_and_size(x)) for x in tests])
    cache, known = root / "copies" / f"{name}.json", {}
    with contextlib.suppress(OSError, ValueError):
        known = json.loads(cache.read_bytes())
    if new := {key: path for path, key in keys.items() if key not in known}:
        sizes = {_count_and_size(files[path]) for path in new.values()}
        exact = {fingerprint_files(x) for x in tests if _count_and_size(x) in sizes}
        with notices.silenced():
            sought = _sought(tests, cache.with_suffix(".npz"))

            def is_copy(key: str) -> bool:
                with contextlib.suppress(UserError):  # Extraction names an unreadable video.
                    return key in exact or _shares_footage(new[key], sought)
                return False

            known |= zip(new, _each(is_copy, list(new), "Looking for test videos"), strict=True)
        _keep(cache, json.dumps(known).encode())
    return {path for path, key in keys.items() if known[key]}


def _shares_footage(video: Path, sought: looks.Sought) -> bool:
    return bool(list(sought.sharing(sought.shown_in(looks.of_video(video)))))


def _sought(tests: Sequence[Sequence[Path]], cache: Path) -> looks.Sought:
    with contextlib.suppress(Exception), np.load(cache) as arrays:  # It may be absent or damaged.
        return looks.Sought(**arrays)
    pictures = _each(_pictures, tests, "Reading the test videos")
    owners = np.repeat(np.arange(len(tests)), [len(x) for x in pictures])
    sought, buffer = looks.Sought(np.concatenate(pictures), owners), io.BytesIO()
    np.savez(buffer, pictures=sought.pictures, owners=owners)
    _keep(cache, buffer.getvalue())
    return sought


def _pictures(files: Sequence[Path]) -> np.ndarray:
    """Returns some thumbnails [T, V, S, S] of a test video, or none if it is blank or damaged."""
    with contextlib.suppress(UserError):
        if len(files) == 1:
            found = looks.of_video(files[0])
            found = found[looks.spread(len(found), SOUGHT)]
        else:
            chosen = looks.spread(len(files), SOUGHT)
            found = np.stack([looks.of_image(read_image(files[i])) for i in chosen])
        return found[np.ptp(found[:, 0], axis=(1, 2)) > 2 * looks.TOLERANCE]
    return np.empty((0, 3, looks.SIDE, looks.SIDE), np.uint8)


def _each(function: Callable[[Any], Any], items: Sequence[Any], title: str = "") -> list[Any]:
    with ThreadPoolExecutor() as pool:
        results = pool.map(function, items)
        return list(tqdm(results, title, len(items), unit="video", delay=2, disable=not title))


def _keep(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):  # Training may only read `data.root`.
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content, shared=True)


def _count_and_size(files: Sequence[Path]) -> tuple[int, int] | None:
    """Returns the number of files and the first one's size, which exact copies have in common."""
    try:
        return len(files), files[0].stat().st_size
    except OSError:
        return None
