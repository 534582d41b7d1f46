"""Opens the videos that Scr4tch trains on.

They give frames alone, cropped to their central square so that pixels stay square.
"""

import dataclasses
import functools
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from sdm_jax.data.sources import davis, leakage, registry
from sdm_jax.data.sources.folder import Folder, find_videos
from sdm_jax.data.sources.masked import MaskedVideo
from sdm_jax.data.sources.source import Source, Video, clip_name, fingerprint
from sdm_jax.errors import UserError
from sdm_jax.scenes.streaming import Streamed
from sdm_jax.scenes.world import layout
from sdm_jax.scr4tch import posed, synthetic
from sdm_jax.scr4tch.framing import square
from sdm_jax.video.cuts import MarkedVideo
from sdm_jax.video.reading import iter_frames

log = logging.getLogger(__name__)


def iter_squares(
    path: Path, fps: float, size: int, source_fps: float | None = None
) -> Iterator[np.ndarray]:
    """Yields a video's frames at `fps`, cropped and resized to uint8 [size, size, 3]."""
    return (square(x, size) for x in iter_frames(path, fps, None, source_fps=source_fps))


class SquareVideos(Folder):
    """A folder of the user's videos, whose frames are cropped to their central square."""

    def _video(self, path: Path, files: list[Path]) -> Video:
        video = super()._video(path, files)
        frames = functools.partial(iter_squares, path, source_fps=self.source_fps)

        def marked(fps: float, size: int) -> Iterator[tuple[np.ndarray, float | None]]:
            whole = MarkedVideo(path, fps, None, self.source_fps)
            return ((square(frame, size), cut) for frame, cut in whole)

        return Video(video.name, fingerprint(video.fingerprint, "square"), frames, marked=marked)


@dataclasses.dataclass
class SyntheticSource(Source):
    """Ray-cast clips that are rendered during extraction. Their true geometry is never stored."""

    counts: dict[str, int]  # This counts each split's clips. All but `train` are held out.
    typical_frames: int
    simple: bool = False
    name: str = "synthetic"

    @property
    def stamp(self) -> str:
        return fingerprint(*self._identity, self.counts)

    def videos(self) -> list[Video]:
        return [
            Video(
                name=clip_name(split, index),
                fingerprint=fingerprint(*self._identity, split, index),
                frames=functools.partial(self._frames, split, index),
                held_out=split != "train",
            )
            for split, count in self.counts.items()
            for index in range(count)
        ]

    def streamed(self, config: ConfigDict) -> Streamed:
        length = max(self.typical_frames, config.data.frames)
        return synthetic.StreamedScenes.of(config, length, simple=self.simple)

    @property
    def _identity(self) -> tuple[str, int, int]:
        return synthetic.kind(self.simple), synthetic.VERSION, self.typical_frames

    def _frames(self, split: str, index: int, fps: float, size: int) -> Iterator[np.ndarray]:
        clip = synthetic.render_clip(split, index, self.typical_frames, size, self.simple)
        return iter(clip.frames)


@dataclasses.dataclass
class WorldSource(SyntheticSource):
    """Natural scenes that are rendered during extraction, and stored without their geometry."""

    name: str = "world"

    def streamed(self, config: ConfigDict) -> Streamed:
        return synthetic.StreamedNatural.of(config, max(self.typical_frames, config.data.frames))

    @property
    def _identity(self) -> tuple[str, int, int]:
        return "square pixels", layout.VERSION, self.typical_frames

    def _frames(self, split: str, index: int, fps: float, size: int) -> Iterator[np.ndarray]:
        return iter(synthetic.Filmed(split, index, self.typical_frames, size).render().frames)


SOURCES: dict[str, registry.Factory] = dict(
    synthetic=lambda config: _rendered(SyntheticSource, config, "synthetic"),
    world=lambda config: _rendered(WorldSource, config, "world"),
    videos=lambda config: registry.own_videos(config, evaluation_videos(config), SquareVideos),
)


def training_sources(config: ConfigDict) -> list[Source]:
    """Opens the sources of `config.data.mix`. Copies of the test videos are left out."""
    return registry.training_sources(config, SOURCES)


def evaluation_videos(config: ConfigDict) -> Iterator[list[Path]]:
    """Yields the files of each video that `sdm probe` tests on. Of DAVIS, those are in `val`."""
    folders = {
        x: config.evaluation[x] for x in ("davis", "posed", "footage") if config.evaluation[x]
    }
    for key, setting in folders.items():
        if not (root := Path(setting).expanduser()).is_dir():
            log.warning("config.evaluation.%s: %s is absent, so copies go unnoticed.", key, root)
        elif key == "davis":
            yield from leakage.named_videos(root, {x.name for x in read_davis(config) if x.test})
        else:
            for sequence in posed.find(root) if key == "posed" else [root]:
                yield from (files for _, files in find_videos(sequence))


def read_davis(config: ConfigDict) -> list[MaskedVideo]:
    """Returns the videos of `config.evaluation.davis`, or none if that is not set."""
    try:
        return davis.read(config.evaluation.davis) if config.evaluation.davis else []
    except UserError as error:
        raise UserError(str(error).replace("config.data.", "config.evaluation.", 1)) from error


def _rendered(kind: type[SyntheticSource], config: ConfigDict, name: str) -> Source:
    options = config.data[name]
    counts = dict(train=options.clips, validation=options.validation_clips)
    return kind(counts, options.frames, config.data.simple_scenes)
