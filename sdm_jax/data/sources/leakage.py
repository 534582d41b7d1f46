"""Keeps the probes' test videos from training. Copies are known by their bytes or their looks."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from sdm_jax.data.feeds import store_folder
from sdm_jax.data.sources import camerabench, dl3dv, masked, ssv2
from sdm_jax.data.sources.download import Download, walk
from sdm_jax.data.sources.folder import VIDEO_SUFFIXES, find_videos
from sdm_jax.data.sources.source import fingerprint, fingerprint_files, in_threads
from sdm_jax.data.store import INDEX, Store
from sdm_jax.errors import UNREADABLE, UserError
from sdm_jax.files import npz_bytes, write_atomically
from sdm_jax.video import looks
from sdm_jax.video.images import read_image

FORMAT_VERSION = 2  # It is part of the names of the cache's files, so no other version reads them.
SOUGHT = 8  # This many pictures of each test video are sought, so a quarter of one is enough.


# Each dataset's download, and a function from its folder to the names of its test videos.
TESTED: list[tuple[Download, Callable[[str], Iterable[str]]]] = [
    (ssv2.DOWNLOAD, lambda folder: ssv2.read(folder).validation),
    (dl3dv.DOWNLOAD, dl3dv.test_names),
    (masked.DAVIS, lambda folder: [x.name for x in masked.read_davis(folder) if x.test]),
    (
        masked.YOUTUBE_VOS,
        lambda folder: [x.name for x in masked.read_youtube_vos(folder) if x.test],
    ),
    # Each of CameraBench's groups of labels has a split of its own, so any video may be tested.
    (camerabench.DOWNLOAD, lambda folder: [x.name for x in camerabench.read(folder)]),
]


def probe_test_videos(config: ConfigDict, strict: bool = True) -> Iterator[list[Path]]:
    """Yields the files of each test video, for Kubric and every dataset whose key is set.

    Whatever bears a test video's name in its dataset's folder counts: other resolutions, previews
    and masks show the same motion. Unless `strict`, a dataset that cannot be read is passed over.
    """
    for folder in Path(config.data.root).expanduser().glob("kubric/*/test"):
        yield from (content for _, content in find_videos(folder))
    for download, test_names in TESTED:
        try:
            if setting := config.data[download.key]:
                yield from named_videos(download.root(setting), test_names(setting))
        except UserError:
            if strict:
                raise


def named_videos(root: Path, names: Iterable[str]) -> Iterator[list[Path]]:
    """Yields the files of each video under `root` whose name or folder is one of `names`."""
    names = {name.lower() for name in names}
    for folder, subfolders, files in walk(root):
        for file in files:
            stem, dot, suffix = file.lower().rpartition(".")
            if stem in names and dot + suffix in VIDEO_SUFFIXES:
                yield [folder / file]
        for named in (x for x in subfolders if x.lower() in names):
            yield from (content for _, content in find_videos(folder / named))
        subfolders[:] = [x for x in subfolders if x.lower() not in names]


def check_not_trained_on(trained: ConfigDict, tests: Iterable[Sequence[Path]]) -> None:
    """Raises UserError if a run was trained on copies of test videos.

    That happens when the test data was added to the config only after training.

    Args:
        trained: The run's config. Only its store records which videos it was trained on.
        tests: The files of each test video.
    """
    store = store_folder(trained)
    if not (trained.data.videos and (store / "videos" / INDEX).exists()):
        return
    root = Path(trained.data.videos).expanduser()
    stored = {root / name for name in Store.open(store).table("videos").names}
    own = (x for x in find_videos(root) if x[0] in stored)
    if seen := copies(own, list(tests), Path(trained.data.root).expanduser()):
        raise UserError(
            f"The run was trained on {len(seen)} of the test videos, such as {min(seen)}. Name the "
            "test data in the config and train anew, or probe without that dataset."
        )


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
    keys = dict(zip(files, in_threads(fingerprint_files, list(files.values())), strict=True))
    name = fingerprint(FORMAT_VERSION, [(str(x[0]), _count_and_size(x)) for x in tests])
    cache, known = root / "copies" / f"{name}.json", {}
    with contextlib.suppress(OSError, ValueError):
        known = json.loads(cache.read_bytes())
    if new := {key: path for path, key in keys.items() if key not in known}:
        sizes = {_count_and_size(files[path]) for path in new.values()}
        exact = {fingerprint_files(x) for x in tests if _count_and_size(x) in sizes}
        sought = _sought(tests, cache.with_suffix(".npz"))

        def is_copy(key: str) -> bool:
            with contextlib.suppress(UserError):  # Extraction names an unreadable video.
                return key in exact or _shares_footage(new[key], sought)
            return False

        known |= zip(new, in_threads(is_copy, list(new), "Looking for test videos"), strict=True)
        _keep(cache, json.dumps(known).encode())
    return {path for path, key in keys.items() if known[key]}


def _shares_footage(video: Path, sought: looks.Sought) -> bool:
    return bool(list(sought.sharing(sought.shown_in(looks.of_video(video).frames))))


def _sought(tests: Sequence[Sequence[Path]], cache: Path) -> looks.Sought:
    with contextlib.suppress(*UNREADABLE), np.load(cache) as arrays:
        return looks.Sought(**arrays)
    sought = looks.Sought.of(in_threads(_pictures, tests, "Reading the test videos"))
    _keep(cache, npz_bytes(pictures=sought.pictures, details=sought.details, owners=sought.owners))
    return sought


def _pictures(files: Sequence[Path]) -> looks.Looks:
    """Returns some thumbnails of a test video, or none if it is blank or damaged."""
    with contextlib.suppress(UserError):
        if len(files) == 1:
            found = looks.of_video(files[0]).some(SOUGHT)
        else:
            found = looks.of_stills(read_image(files[i]) for i in looks.spread(len(files), SOUGHT))
        return looks.Looks(*(x[looks.is_telling(found.frames[:, 0])] for x in found))
    return looks.of_stills([])


def _keep(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):  # Training may only read `data.root`.
        write_atomically(path, content, shared=True)


def _count_and_size(files: Sequence[Path]) -> tuple[int, int] | None:
    """Returns the number of files and the first one's size, which exact copies have in common."""
    try:
        return len(files), files[0].stat().st_size
    except OSError:
        return None
