"""Finds the probes' test videos, so that copies among the user's own can be kept from training."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ml_collections import ConfigDict

from sdm_jax.data.feeds import store_folder
from sdm_jax.data.sources import camerabench, davis, dl3dv, ssv2, youtube_vos
from sdm_jax.data.sources.barred import copies
from sdm_jax.data.sources.download import walk
from sdm_jax.data.sources.folder import VIDEO_SUFFIXES, find_videos
from sdm_jax.data.store import INDEX, Store
from sdm_jax.errors import UserError


def probe_test_videos(config: ConfigDict, strict: bool = True) -> Iterator[list[Path]]:
    """Yields the files of each test video, for Kubric and every dataset whose key is set.

    Whatever bears a test video's name in its dataset's folder counts: other resolutions, previews
    and masks show the same motion. Unless `strict`, a dataset that cannot be read is passed over.
    """
    for folder in Path(config.data.root).expanduser().glob("kubric/*/test"):
        yield from (content for _, content in find_videos(folder))
    for reader in (ssv2, dl3dv, davis, youtube_vos, camerabench):
        try:
            if setting := config.data[reader.DOWNLOAD.key]:
                yield from named_videos(reader.DOWNLOAD.root(setting), reader.test_names(setting))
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
