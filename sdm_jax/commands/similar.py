"""`sdm similar`: lists the shots in a folder whose motion is most like a given video's."""

import io
import itertools
import logging
import os
from collections.abc import Iterable, Iterator
from json import dumps
from pathlib import Path
from typing import Any

import numpy as np

from sdm_jax.data.sources.source import Notes, fingerprint_files
from sdm_jax.embedding import index
from sdm_jax.embedding.folder import INDEX, TAGGED, Manifest, Origin, read_manifest
from sdm_jax.embedding.index import Index, IndexedShot
from sdm_jax.errors import UserError, printable
from sdm_jax.files import is_there

log = logging.getLogger(__name__)


def run(
    video: Path,
    among: Path,
    by: str,
    top: int,
    json: bool,
    keep_missing: bool = False,
    shot: int | None = None,
    model: str | None = None,
    source_fps: float | None = None,
) -> int:
    """Prints the nearest shots, leaving out videos that have changed or, unless asked, are gone."""
    manifest, shots = _open(among, by)
    compared = index.compared_arrays(manifest)[by]
    own = _find(video, shots, among)
    rows = np.flatnonzero(shots.shots[:, 0] == own) if own is not None else np.empty(0, int)
    if own is None:
        found = _read_query(video, model, manifest, source_fps)
        places = np.array([x[:3] for x in found]).reshape(-1, 3)
        wanted = found[_chosen(video, places, shot)].outlines[by]
    else:
        rows = rows[[_chosen(video, shots.shots[rows, 1:], shot)]]
        wanted = shots.outlines[rows[0]]

    distances = index.direction_distances(shots.outlines, wanted, compared, manifest["matching"])
    ranked = (i for i in np.argsort(distances, kind="stable") if i not in rows)
    notes = Notes(str(among))
    nearest = list(itertools.islice(_current(ranked, shots, keep_missing, notes), top))
    notes.warn()

    listed = [_describe(shots, i, among) | dict(distance=distances[i]) for i in nearest]
    if json:
        print(dumps(dict(by=by, compared=compared, nearest=listed)))
        return 0
    shot_counts = np.bincount(shots.shots[:, 0].astype(int))
    for i, x in zip(nearest, listed, strict=True):
        span = f"  shot {x['shot']}, {x['start_s']:g} to {x['end_s']:g} s"
        is_split = x["shot"] or shot_counts[int(shots.shots[i, 0])] > 1
        print(f"{x['distance']:.3f}  {printable(x['video'])}{span if is_split else ''}")
    return 0


def _open(among: Path, by: str) -> tuple[Manifest, Index]:
    """Reads the manifest and the index of a folder that `sdm tag` or `sdm embed` wrote."""
    manifest = read_manifest(among)
    if (among / TAGGED).exists() or (among / INDEX).exists():
        shots = index.read(among / INDEX, by)
    else:
        from sdm_jax.embedding.tokens import index_of

        log.info("%s has no index, so every file is read. `sdm embed` writes one.", among)
        shots = index.read(io.BytesIO(index_of(among)), by)
    if not len(shots.shots):
        raise UserError(f"{among}: holds no shots. Tag or embed some videos into it first.")
    return manifest, shots


def _read_query(
    path: Path, model: str | None, manifest: Manifest, source_fps: float | None
) -> list[IndexedShot]:
    """Outlines a video that is not in the folder, with the model that the folder was made with.

    That is `model`, or else is where it was then. This needs JAX, which takes seconds to start.
    """
    from sdm_jax.config import compile_cache
    from sdm_jax.sdm.loading import load
    from sdm_jax.tagging.shots import Video, read_videos

    compile_cache.keep()
    encoder = load(model or manifest["model_path"])
    same = manifest["model"] in (encoder.digest, encoder.weights_digest)
    if index.compared_arrays(manifest)["object"] == "object":
        readout = encoder.probes.get("object")
        same &= bool(readout and readout.bias.tolist() == manifest["probes"]["object"]["bias"])
    if not same:
        raise UserError(
            f"{path}: is not in the folder, so it needs the model that the folder was made with. "
            "Give that as --model."
        )
    (video,) = read_videos(encoder, [Video(path)], source_fps, window=manifest["window"])
    if video.error:
        raise video.error
    return index.outlined(video.arrays | encoder.motions(video.arrays), video.bounds, manifest)


def _find(video: Path, shots: Index, among: Path) -> int | None:
    """Returns the row of a video in the index: by its path or its .npz's, or else by content."""
    path = os.path.realpath(video)
    tokens = os.path.relpath(path, os.path.realpath(among))
    for row, fields in enumerate(shots.videos):
        if (known := Origin(*fields)).source != path and known.tokens != tokens:
            continue
        if not known.has_changed():
            return row
        if known.source != path:
            raise UserError(f"{known.source}: has changed since it was embedded. Embed it again.")
    checksum, fingerprint = Origin.of(video).checksum, fingerprint_files([video], None)
    for row, known in enumerate(itertools.starmap(Origin, shots.videos)):
        if known.checksum == checksum if known.checksum else known.fingerprint == fingerprint:
            return row
    return None


def _chosen(video: Path, places: np.ndarray, shot: int | None) -> int:
    """Returns the row of `places` [M, 3] for the wanted shot's number, or else for the longest."""
    numbers, starts, ends = places.T
    if shot is None and len(places):
        longest = int(np.argmax(ends - starts))
        if len(places) > 1:
            log.info("Comparing with its longest shot, %d. --shot picks another.", numbers[longest])
        return longest
    if shot not in numbers:
        which = "no shot" if shot is None else f"no shot {shot}"
        raise UserError(f"{video}: has {which} that is long enough to move. Shots count from 0.")
    return int(np.argmax(numbers == shot))


def _current(
    ranked: Iterable[Any], shots: Index, keep_missing: bool, notes: Notes
) -> Iterator[int]:
    """Yields the shots whose videos still hold what was indexed, and notes the others."""
    for shot in ranked:
        video = shots.video_of(shot)
        if video.has_changed():
            notes.add("videos left out because they have changed; add them again", video.source)
        elif not (keep_missing or is_there(video.source)):
            notes.add("videos left out because they are gone; see --keep-missing", video.source)
        else:
            yield shot


def _describe(shots: Index, shot: int, among: Path) -> dict[str, Any]:
    video, (_, number, start, end) = shots.video_of(shot), shots.shots[shot].tolist()
    place = dict(video=video.source, shot=int(number), start_s=round(start, 3), end_s=round(end, 3))
    return place | (dict(tokens=str(among / video.tokens)) if video.tokens else {})
