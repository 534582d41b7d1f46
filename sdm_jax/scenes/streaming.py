"""Renders scenes when a batch needs them, so that they take no store and never repeat.

The host samples each scene's few numbers, and the device that trains on it makes its pixels.

Axes: K scenes, T frames of a clip, H and W pixels.
"""

import abc
import contextlib
import dataclasses
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any, ClassVar, Self

import jax
import numpy as np
from ml_collections import ConfigDict

from sdm_jax.labels import Label
from sdm_jax.scenes.synthetic.recipe import TRAINING_KINDS
from sdm_jax.video.sizes import Size, height_and_width, longer_side

SCENES_PER_SEED = 2**48  # Runs with different seeds share no training scene.

_uploading = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Streamed(abc.ABC):
    """An endless source of scenes, which takes the place of a store's table in a `Stream`.

    Its first rows are the split `validation`, and all others are the split `train`.

    Attributes:
        length: The number of frames in a scene, of which a clip may take some.
        size: The size of a frame, in pixels.
        fps: The number of frames per second of the scene's time.
        seed: The run's seed.
        validation_clips: The number of held-out scenes.
    """

    source: ClassVar[str]  # the source's name in `data.mix`
    labelled: ClassVar[bool] = True
    length: int
    size: Size
    fps: float
    seed: int
    validation_clips: int

    @classmethod
    def of(cls, config: ConfigDict, length: int, **more: Any) -> Self:
        """Returns the scenes of `length` frames that a config asks for."""
        features, held_out = config.features, config.data[cls.source].validation_clips
        return cls(length, features.image_size, features.fps, config.seed, held_out, **more)

    @property
    @abc.abstractmethod
    def digest(self) -> str:
        """Text that changes whenever the scenes do, for a run's record."""

    @abc.abstractmethod
    def draw(self, split: str, index: int, times: np.ndarray) -> Any:
        """Samples a scene, and returns the arrays that `pixels` needs for its frames `times`."""

    @abc.abstractmethod
    def pixels(self, scene: Any, textures: jax.Array) -> jax.Array:
        """Renders one result of `draw` to uint8 [T, H, W, 3]. It is a pure JAX function."""

    @property
    def side(self) -> int:
        """The height and width of the frames of `pixels`, which `render` then resizes."""
        return longer_side(self.size)

    @property
    def texels(self) -> int:
        """The length of the result of `textures`."""
        return 0

    def textures(self, split: str) -> np.ndarray:
        """Returns the uint32 [texels] that all of a split's scenes share."""
        return np.zeros(self.texels, np.uint32)

    def true_motion(self, row: int) -> np.ndarray | None:
        """Returns the camera's and the object's motion in a scene, [T - 1, 9], if it is known."""
        return None

    def rows(self, label: Label) -> tuple[range, np.ndarray]:
        """Returns the training rows and the held-out rows of the scenes with a label."""
        kinds = TRAINING_KINDS if self.labelled else (Label.UNLABELLED,)
        first = self.validation_clips + self.seed * SCENES_PER_SEED
        held_out = np.flatnonzero(np.resize(kinds, self.validation_clips) == label)
        return range(first + kinds.index(label), first + SCENES_PER_SEED, len(kinds)), held_out

    def locate(self, row: int) -> tuple[str, int]:
        """Returns the split of a row's scene, and its index in that split."""
        held_out = row < self.validation_clips
        return ("validation", row) if held_out else ("train", row - self.validation_clips)

    def render(self, split: str, scenes: Sequence[Any], device: Any) -> jax.Array:
        """Renders results of `draw` on a device, to uint8 [K, T, H, W, 3]."""
        with _uploading:
            textures = _textures_on(self, split, device)
        stacked = jax.tree.map(lambda *x: np.stack(x), *scenes)
        return _render(self, jax.device_put(stacked, device), textures)

    def traced(self, count: int, frames: int, device: Any) -> jax.stages.Traced:
        """Returns the program of `render` for `count` clips of so many frames."""
        sharding = jax.sharding.make_single_device_sharding(device)
        there = functools.partial(jax.ShapeDtypeStruct, sharding=sharding)
        scene = self.draw("train", 0, np.arange(frames))
        scenes = jax.tree.map(lambda x: there((count, *x.shape), x.dtype), scene)
        return _render.trace(self, scenes, there((self.texels,), np.uint32))


@functools.partial(jax.jit, static_argnums=0)
def _render(streamed: Streamed, scenes: Any, textures: jax.Array) -> jax.Array:
    with jax.named_scope("rendering"):
        frames = jax.vmap(streamed.pixels, (0, None))(scenes, textures)
        shape = (*frames.shape[:2], *height_and_width(streamed.size), 3)
        if shape == frames.shape:
            return frames
        return jax.image.resize(frames, shape, "cubic").round().clip(0, 255).astype(np.uint8)


@functools.lru_cache(64)
def _textures_on(streamed: Streamed, split: str, device: Any) -> jax.Array:
    return jax.device_put(streamed.textures(split), device)


@contextlib.contextmanager
def drawing_pool(processes: int) -> Iterator[Executor]:
    """Gives processes to call `draw` in. Threads would not do, since it holds Python's lock."""
    context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork.
    with ProcessPoolExecutor(processes, context, initializer=_follow_parent) as pool:
        yield pool


def _follow_parent() -> None:
    """Makes a worker outlast a signal that lets its parent save, and end if that one is killed."""
    for request in (signal.SIGINT, signal.SIGTERM):
        signal.signal(request, signal.SIG_IGN)
    parent: Any = multiprocessing.parent_process()
    threading.Thread(target=lambda: (parent.join(), os._exit(1)), daemon=True).start()
