"""Scr4tch's videos: frames alone, cut to their middle square so that pixels stay square."""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from sdm_jax.data.images import resize_image
from sdm_jax.data.shares import shares
from sdm_jax.data.sources.folder import Folder
from sdm_jax.data.sources.source import Source, Video, clip_name, fingerprint
from sdm_jax.data.video import iter_frames
from sdm_jax.errors import UserError
from sdm_jax.scr4tch import scenes


def middle_square(image: np.ndarray) -> np.ndarray:
    """[H, W, ...] to [S, S, ...], where S is the shorter side."""
    side = min(image.shape[:2])
    top, left = ((x - side) // 2 for x in image.shape[:2])
    return image[top : top + side, left : left + side]


def square(image: np.ndarray, size: int) -> np.ndarray:
    """uint8 [H, W, 3] to [size, size, 3]."""
    return np.array(resize_image(Image.fromarray(middle_square(image)), size, size))


def iter_squares(
    path: Path, fps: float, size: int, source_fps: float | None = None
) -> Iterator[np.ndarray]:
    return (square(x, size) for x in iter_frames(path, fps, None, source_fps=source_fps))


class Squares(Folder):
    def _video(self, path: Path, files: list[Path]) -> Video:
        video = super()._video(path, files)
        frames = functools.partial(iter_squares, path, source_fps=self.source_fps)
        return Video(video.name, fingerprint(video.fingerprint, "square"), frames)


@dataclasses.dataclass
class Scenes(Source):
    """Rendered as they are extracted. Their true geometry is never stored."""

    counts: dict[str, int]  # by split; all but `train` are held out
    typical_frames: int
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

    @property
    def _identity(self) -> tuple[str, int, int]:
        return "free cameras", scenes.VERSION, self.typical_frames

    def _frames(self, split: str, index: int, fps: float, size: int) -> Iterator[np.ndarray]:
        return iter(scenes.render_clip(split, index, self.typical_frames, size).frames)


def training_sources(config: ConfigDict) -> list[Source]:
    data, mix = config.data, shares(config)
    if others := sorted(mix.keys() - {"synthetic", "videos"}):
        raise UserError(
            f"config.data.mix: Scr4tch reads synthetic and videos, not {others[0]}. Give a "
            "dataset's folder of videos as config.data.videos."
        )
    sources: list[Source] = []
    if "synthetic" in mix:
        counts = dict(train=data.synthetic.clips, validation=data.synthetic.validation_clips)
        sources.append(Scenes(counts, data.synthetic.frames))
    if "videos" in mix:
        if not data.videos:
            raise UserError(
                "config.data.mix: names videos. Give their folder as config.data.videos."
            )
        sources.append(Squares(Path(data.videos).expanduser(), data.source_fps or None))
    return sources
