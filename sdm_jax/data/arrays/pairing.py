"""Pairs a few frames of a saved array with the backbone's features of the same frames of its video.

Axes: N patches, K saved blocks, B chosen blocks, D the backbone's width, and C channels.
"""

import collections
import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sdm_jax.backbones.backbone import CHUNK, Backbone
from sdm_jax.backbones.vit import ViT
from sdm_jax.data.arrays.conversion import normalise, split_blocks
from sdm_jax.data.arrays.files import ArrayFile
from sdm_jax.data.arrays.layouts import Layout
from sdm_jax.video.images import LazyImage, resize_image
from sdm_jax.video.reading import at_rate, iter_timed_frames

LAST_FRAME = 10  # No later frame is compared, since a rate that is only rounded drifts.
SAME_FRAME = 0.99  # At this correlation, no other frame of the video is tried.


class Pair(NamedTuple):
    """One frame's patch tokens, as they were saved and as the backbone gives them."""

    frame: int
    saved: np.ndarray  # float32 [N, C]
    computed: np.ndarray  # float32 [N, C]
    correlations: np.ndarray  # float [B, K]

    @property
    def likeness(self) -> float:
        """The mean correlation of each chosen block with the saved block that is most like it."""
        return float(self.correlations.max(axis=1).mean())


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The frames that a config reads, and the rates of the arrays and videos that it is given."""

    image_size: int
    fps: float
    arrays_fps: float
    source_fps: float | None  # It applies to image folders and to files that state no rate.

    def frames(self, count: int) -> list[int]:
        """Returns which of an array's `count` frames are read."""
        return list(at_rate(range(count), self.fps, self.arrays_fps))


class Footage:
    """A video's length, and its frames around the times of the array's frames that are compared.

    Programs differ in which frame they pick for a time, so any within half a period will do.

    Attributes:
        seconds: The time from the first frame to the last.
    """

    def __init__(self, path: Path, sampling: Sampling, count: int) -> None:
        picked = sampling.frames(count)[: LAST_FRAME + 1]
        times = {i: i / sampling.arrays_fps for i in (0, picked[len(picked) // 2], picked[-1])}
        self._near: dict[int, list[tuple[float, np.ndarray]]] = {i: [] for i in times}
        self.seconds, size, reach = 0.0, sampling.image_size, 0.5 / sampling.fps + 1e-3
        latest: dict[int, tuple[float, LazyImage]] = {}

        def watch(time: float, load: LazyImage) -> None:
            self.seconds = time
            for i, wanted in times.items():
                if abs(time - wanted) <= reach:
                    image = np.array(resize_image(load(), size, size))
                    self._near[i].append((abs(time - wanted), image))
                elif time < wanted:
                    latest[i] = (wanted - time, load)

        frames = iter_timed_frames(path, sampling.fps, size, sampling.source_fps, watch)
        collections.deque(frames, maxlen=0)
        for i, (distance, load) in latest.items():
            if not self._near[i]:  # A frame that is held for long is still on show.
                self._near[i].append((distance, np.array(resize_image(load(), size, size))))

    def pairs(self, array: ArrayFile, layout: Layout, backbone: Backbone) -> list[Pair]:
        """Pairs each compared frame of the array with the frame nearby that is most like it."""
        return [self._pair(i, layout.read(array, i), backbone) for i in self._near]

    def _pair(self, frame: int, tokens: np.ndarray, backbone: Backbone) -> Pair:
        images = [image for _, image in sorted(self._near[frame], key=lambda near: near[0])]
        tried: list[Pair] = []
        for start in range(0, len(images), CHUNK):
            for computed in backbone(np.stack(images[start : start + CHUNK])):
                saved = tokens[-len(computed) :]
                pair = Pair(frame, saved, computed, _correlations(saved, computed, backbone.vit))
                tried = [max([*tried, pair], key=lambda x: x.likeness)]
            if tried[0].likeness > SAME_FRAME:
                break
        return tried[0]


def _correlations(saved: np.ndarray, computed: np.ndarray, vit: ViT) -> np.ndarray:
    """Returns how well each saved block follows each chosen one across the patches, as [B, K].

    Each channel is standardised, so the weights of a final norm make no difference.
    """

    def by_channel(blocks: np.ndarray) -> np.ndarray:
        standard = normalise(blocks.transpose(1, 2, 0))
        return standard.reshape(len(standard), -1)

    ours, theirs = by_channel(split_blocks(computed, vit)[0]), split_blocks(saved, vit)[0]
    products = [ours @ by_channel(x).T for x in (theirs, normalise(theirs))]
    return np.maximum(*products) / ours.shape[1]
