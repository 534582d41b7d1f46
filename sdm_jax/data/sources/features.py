"""Gives a folder of features that the user has already extracted as a source."""

import collections
import dataclasses
import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import numpy as np
from ml_collections import ConfigDict

from sdm_jax.backbones.backbone import Backbone
from sdm_jax.data import array_check
from sdm_jax.data.array_check import Sampling
from sdm_jax.data.arrays import SUFFIXES, Conversion, open_array
from sdm_jax.data.sources.folder import find_videos, walk
from sdm_jax.data.sources.source import Source, Video, fingerprint_files, in_threads
from sdm_jax.errors import UserError, printable
from sdm_jax.video.sizes import Size

log = logging.getLogger(__name__)


def from_config(config: ConfigDict) -> Source:
    data, fps = config.data, config.features.fps
    if not data.features:
        raise UserError(
            "config.data.mix: names features. Give their folder as config.data.features."
        )
    if data.skip_cuts:
        log.warning("config.data.skip_cuts: cuts are not looked for in config.data.features.")
    rates = (fps, data.features_fps or fps, data.source_fps or None)
    arrays = Path(data.features).expanduser()
    videos = Path(data.features_videos or arrays).expanduser()
    return Features(arrays, videos, Sampling(config.features.image_size, *rates))


@dataclasses.dataclass
class Features(Source):
    """The arrays under a folder, one for each video. They can be read once `check` has passed."""

    root: Path
    videos_root: Path  # It holds the videos of some of the arrays, under the same names.
    sampling: Sampling
    name: str = "features"
    _conversion: Conversion | None = dataclasses.field(default=None, init=False, repr=False)

    def videos(self) -> list[Video]:
        return self._listing

    def check(self, backbone: Backbone | None) -> None:
        assert backbone, "Only models with a backbone have this source."
        if not (known := self._with_videos()):
            example = printable(Path(self._listing[0].name).with_suffix(".mp4").as_posix())
            raise UserError(
                f"{self.videos_root}: holds no video with an array's name, such as {example}. At "
                "least one is needed, to check that the arrays hold this backbone's features. Put "
                "it beside its array, or give the videos' folder as config.data.features_videos."
            )
        # The first ones to be compared are spread over the whole folder.
        stride = max(len(known) // array_check.SAMPLES, 1)
        spread = (pair for start in range(stride) for pair in known[start::stride])
        self._conversion = array_check.check(spread, backbone, self.sampling)

    @functools.cached_property
    def _listing(self) -> list[Video]:
        cure = "Give config.data.features a folder with a .npy or .safetensors file for each video."
        if not self.root.is_dir():
            raise UserError(f"{self.root}: is not a folder. {cure}")

        def unlisted(error: OSError) -> None:
            log.warning("Skipped %s: %s.", printable(str(error.filename)), error.strerror)

        files = (folder / name for folder, _, names in walk(self.root, unlisted) for name in names)
        paths = sorted(x for x in files if x.suffix.lower() in SUFFIXES and not x.is_fifo())
        if not paths:
            raise UserError(f"{self.root}: holds no arrays. {cure}")
        return in_threads(self._video, paths)

    def _video(self, path: Path) -> Video:
        def frames(fps: float, size: Size) -> NoReturn:
            raise UserError(f"{printable(str(path))}: holds features, and no frames.")

        name = path.relative_to(self.root).as_posix()
        key = fingerprint_files([path], float(self.sampling.arrays_fps))
        return Video(name, key, frames, features=functools.partial(self._read, path))

    def _read(self, path: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        assert self._conversion, "`check` comes first."
        array = open_array(path)
        for frame in self.sampling.frames(self._conversion.layout.count_frames(array)):
            yield self._conversion.read(array, frame)

    def _with_videos(self) -> list[tuple[Path, Path]]:
        """Returns each array whose video is there, with that video.

        They are matched by their paths in their folders, or else by a name that no other has.
        """
        if not self.videos_root.is_dir():
            raise UserError(f"config.data.features_videos: {self.videos_root} is not a folder.")
        videos = collections.defaultdict(set)
        for path, _ in find_videos(self.videos_root):
            below = path.relative_to(self.videos_root)
            for name in (below, below.parent / below.stem, path.name, path.stem):
                videos[str(name).casefold()].add(path)
        stems = [Path(video.name).with_suffix("") for video in self._listing]
        uses = collections.Counter(stem.name.casefold() for stem in stems)
        known = []
        for video, stem in zip(self._listing, stems, strict=True):
            whole, last = str(stem).casefold(), stem.name.casefold()
            found = videos[whole] or (videos[last] if uses[last] == 1 else set())
            if len(found) == 1:
                known.append((self.root / video.name, min(found)))
        return known
