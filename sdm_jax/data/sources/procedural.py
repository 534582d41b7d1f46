"""Lists procedurally generated clips as videos, for the sources `Synthetic` and `World`."""

import abc
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np

from sdm_jax.data.sources.source import Source, Video, clip_name, fingerprint
from sdm_jax.scenes.folders import ClipFolder
from sdm_jax.scenes.synthetic.recipe import label_of

Split = TypeVar("Split", bound=ClipFolder)


@dataclasses.dataclass
class Procedural(Source, Generic[Split]):
    """A source of numbered, generated clips. Those of every split but `train` are held out."""

    splits: Sequence[Split]

    def __post_init__(self) -> None:
        self.typical_frames = self.splits[0].frames

    @property
    def stamp(self) -> str:
        return fingerprint([(*self._identity(clips), clips.count) for clips in self.splits])

    def videos(self) -> list[Video]:
        return [
            Video(
                name=clip_name(clips.split, index),
                fingerprint=fingerprint(*self._identity(clips), index),
                frames=functools.partial(self._frames, clips, index),
                label=label_of(clips.split, index),
                held_out=clips.split != "train",
            )
            for clips in self.splits
            for index in range(clips.count)
        ]

    @abc.abstractmethod
    def _identity(self, clips: Split) -> tuple[str | int, ...]:
        """Returns the values that, with a clip's index, decide its frames.

        The frame rate and the image size are left out, since a store has only one of each.
        """

    @abc.abstractmethod
    def _frames(self, clips: Split, index: int, fps: float, size: int) -> Iterator[np.ndarray]:
        """Returns the frames of one clip, each uint8 [size, size, 3]."""
