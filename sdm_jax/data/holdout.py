"""Chooses the held-out videos of sources that have no split of their own.

No video ever changes its split, and videos that share footage share one.
"""

import contextlib
import dataclasses
import itertools
import json
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict
from scipy.cluster.hierarchy import DisjointSet

from sdm_jax.data.sources.source import Video, in_threads
from sdm_jax.errors import UserError, named_damage, printable
from sdm_jax.files import npz_bytes, write_atomically
from sdm_jax.video import looks

HELD_OUT_FRACTION = 0.1  # This fraction of the videos is held out, within the two limits below.
MIN_HELD_OUT, MAX_HELD_OUT = 2, 256
SPLITS, LOOKS = "sides.json", "looks-1"  # in a source's folder; the number is the cache's format

log = logging.getLogger(__name__)


def with_splits(config: ConfigDict, folder: Path, videos: list[Video]) -> list[Video]:
    """Returns the videos, with a split assigned to each that has none.

    The source's `folder` remembers every split that was ever assigned. A new video is left out if
    it shares footage with both splits.
    """
    undecided = {video.fingerprint: video for video in videos if video.held_out is None}
    if not undecided:
        return videos
    path = folder / SPLITS
    with named_damage(f"{path}: is damaged. Restore it, or delete it to hold out anew."):
        settled = dict(json.loads(path.read_bytes())) if path.exists() else {}

    def fills_a_clip(key: str) -> bool:
        video, options = undecided[key], (config.features.fps, config.features.image_size)
        with contextlib.suppress(UserError):
            frames = video.features() if video.features else video.frames(*options)
            return any(True for _ in itertools.islice(frames, config.data.frames - 1, None))
        return False

    groups = DisjointSet(undecided)
    if undecided.keys() - settled.keys() and (files := save_looks(folder, undecided.values())):
        log.info("Looking for copies among %d videos", len(files))
        for a, b in looks.shared_footage(files, _load_looks):
            groups.merge(files[a].stem, files[b].stem)
    splits = assign_splits(groups.subsets(), settled, fills_a_clip)
    write_atomically(path, json.dumps(settled | splits).encode(), shared=True)
    for name in sorted(printable(x.name) for key, x in undecided.items() if key not in splits):
        log.warning("Skipped %s: shares footage with a training and a held-out video.", name)
    kept = (x for x in videos if x.held_out is not None or x.fingerprint in splits)
    return [dataclasses.replace(x, held_out=splits.get(x.fingerprint, x.held_out)) for x in kept]


def assign_splits(
    groups: Iterable[Iterable[str]], settled: Mapping[str, bool], usable: Callable[[str], bool]
) -> dict[str, bool]:
    """Decides which videos are held out. Each group of copies counts as one.

    Videos that already have a split keep it, and pass it on to their group. Usable new groups with
    low fingerprints fill what is left of the quota.

    Args:
        groups: The fingerprints of all the videos, grouped by the footage that they share.
        settled: Whether each video that was assigned earlier is held out.
        usable: Says whether the video with a given fingerprint may be held out.

    Returns:
        Whether each video is held out, by fingerprint. The new ones of a group that already lies in
        both splits get none.
    """
    ordered, new = sorted(map(sorted, groups)), []
    splits: dict[str, bool] = {}
    quota = min(max(round(HELD_OUT_FRACTION * len(ordered)), MIN_HELD_OUT), MAX_HELD_OUT)
    for group in ordered:
        known = {key: settled[key] for key in group if key in settled}
        sides = set(known.values())
        splits |= known if len(sides) > 1 else dict.fromkeys(group, any(sides))
        quota -= any(sides)
        if not known:
            new.append(group)
    # At least as many usable videos as are chosen must be left to train on.
    candidates = list(itertools.islice((x for x in new if any(map(usable, x))), 2 * max(quota, 0)))
    chosen = sorted(candidates, key=len)[: len(candidates) // 2]
    return splits | {key: True for group in chosen for key in group}


def save_looks(folder: Path, videos: Iterable[Video]) -> Sequence[Path]:
    """Returns the files of the videos' thumbnails in a source's folder, and writes any it lacks."""

    def save(path: Path) -> None:
        with contextlib.suppress(UserError):  # Extraction names an unreadable video.
            write_atomically(path, npz_bytes(**wanted[path]()._asdict()), shared=True)

    wanted = {folder / LOOKS / f"{x.fingerprint}.npz": x.looks for x in videos if x.looks}
    in_threads(save, [path for path in wanted if not path.exists()], "Making thumbnails")
    return sorted(filter(Path.exists, wanted))


def _load_looks(path: Path) -> looks.Looks:
    message = f"{path}: is damaged. Delete it, since it is only a cache."
    with named_damage(message), np.load(path) as arrays:
        return looks.Looks(**arrays)
