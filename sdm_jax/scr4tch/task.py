"""Gives the training loop Scr4tch's batches and loss: for a run, or for one video at test time."""

import contextlib
import copy
import dataclasses
import math
import tempfile
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from ml_collections import ConfigDict

from sdm_jax.data import mix, pipeline
from sdm_jax.data.batch import AnyBatch
from sdm_jax.data.mix import Stream, Window
from sdm_jax.scr4tch import trained
from sdm_jax.scr4tch.cues import Estimate
from sdm_jax.scr4tch.framing import square
from sdm_jax.scr4tch.loss import RAMP, Batch, Learner
from sdm_jax.scr4tch.matching import matched
from sdm_jax.scr4tch.model import Scr4tch
from sdm_jax.scr4tch.parts import Schedule
from sdm_jax.scr4tch.trained import Trained
from sdm_jax.training import held_out, loop, sharding, workdir

# A chosen clip is its frames, and its random key as uint32 [2].
Chosen = tuple[Window, np.ndarray]
# A step's frames and their estimates on the devices, and the random keys of this host's clips.
Read = tuple[jax.Array, Estimate | None, np.ndarray]

WARM_UP = 0.1  # The learning rate warms up over this fraction of the steps.


def spaced_frames(rng: np.random.Generator, length: int, frames: int, widest: float) -> np.ndarray:
    """Draws the indices [frames] of evenly spaced frames from a video of `length` frames.

    The gap between them is random. It is at most `widest`, and small enough for the clip to fit.
    """
    gap = 1 + int(rng.random() * min(widest, (length - 1) // (frames - 1)))
    return rng.integers(length - gap * (frames - 1)) + gap * np.arange(frames)


def estimates(model: Scr4tch, clips: np.ndarray, threads: int) -> Estimate | None:
    """Matches each of the uint8 clips [B, N, H, W, 3], if the model has `matching`."""
    if not model.matching:
        return None
    contexts, _ = model.views(clips.shape[1])
    with ThreadPoolExecutor(threads) as pool:
        found = pool.map(lambda frames: matched.estimate(frames, contexts), clips)
    return jax.tree.map(lambda *x: np.stack(x), *found)


class Scr4tchTask:
    """The training task for both stages. The schedule sets each step's phase and frame spacing."""

    constants = ()

    def __init__(
        self, config: ConfigDict, streams: Sequence[Stream], mesh: Mesh, schedule: Schedule
    ) -> None:
        self._config, self._streams, self._mesh, self._schedule = config, streams, mesh, schedule
        self._sampler = mix.Sampler(streams, config.batch_size, config.data.frames, config.seed)
        learner = Learner.of(config)
        self.init, self.loss, self._model = learner.init, learner.loss, learner.model
        # As in the step, each device has its own clips and all the weights, so one trace serves.
        specs: Any = dict(in_specs=(PartitionSpec(), sharding.BY_CLIP), out_specs=sharding.BY_CLIP)
        self._losses = jax.jit(jax.shard_map(learner.losses, mesh=mesh, check_vma=False, **specs))
        self.optimizer_settings = schedule.optimizer_settings
        self._step = 0  # Held-out clips are scored in the phase of the last training batch's step.

    def batches(self, steps: range) -> Generator[Batch]:
        reading = self._read(self._choose, steps, self._config.batch_size)
        with contextlib.closing(reading):
            for self._step, clips in zip(steps, reading, strict=True):
                yield self._batch(*clips)

    def evaluate(self, params: Any) -> dict[str, float]:
        """Returns mean losses on held-out clips of adjacent frames.

        The random choices are the same every time.
        """
        config = self._config
        clips: list[Chosen] = []
        for stream in self._streams:
            limit = math.ceil(config.eval_clips * stream.share)
            for window in mix.held_out_windows(stream, config.data.frames, limit):
                clips.append((window, np.array([0, len(clips)], np.uint32)))

        def losses(read: Read) -> dict[str, jax.Array]:
            loss, terms = self._losses(params, self._batch(*read))
            return dict(loss=loss, **terms)

        microbatch_size = config.batch_size // sharding.microbatches(config, self._mesh.size)
        found = held_out.for_each_clip(clips, microbatch_size, self._read, losses)
        return {f"held_out_{name}": float(x.mean()) for name, x in found.items()}

    def _choose(self, step: int, slot: int) -> Chosen:
        """Picks the clip for one slot of a step's batch. The same seed picks the same clip."""
        stream, video, start, _ = self._sampler.window(step, slot)
        rng = np.random.default_rng([self._config.seed, step, slot])
        widest = self._schedule.widest_spacing(step)
        shot = next(shot for shot in stream.shots(video) if start in shot)
        frames = shot.start + spaced_frames(rng, len(shot), self._config.data.frames, widest)
        key = rng.integers(2**32, size=2, dtype=np.uint32)
        return Window(stream, video, int(frames[0]), int(frames[1] - frames[0])), key

    def _read(
        self, choose: Callable[[int, int], Chosen], steps: range, batch_size: int
    ) -> Generator[Read]:
        """Yields each step's clips."""
        slots, threads = sharding.local_slots(self._mesh, batch_size), self._config.data.threads
        keys = {}

        def window(step: int, slot: int) -> Window:
            chosen, keys[step, slot] = choose(step, slot)
            return chosen

        def with_estimates(batch: AnyBatch) -> tuple[Any, Estimate | None]:
            frames: Any = batch[0]
            if not self._model.matching:
                return frames, None
            shards = sorted(frames.addressable_shards, key=lambda x: x.index[0].start or 0)
            found = estimates(self._model, np.concatenate([x.data for x in shards]), threads)
            return frames, sharding.place_batch(found, self._mesh)

        shape, by_clip = (batch_size, self._config.data.frames), sharding.by_clip(self._mesh)
        batches = pipeline.stream_batches(window, steps, shape, by_clip, threads, with_estimates)
        with contextlib.closing(batches):
            for step, (frames, found) in zip(steps, batches, strict=True):
                yield frames, found, np.stack([keys.pop((step, slot)) for slot in slots])

    def _batch(self, frames: jax.Array, found: Estimate | None, keys: np.ndarray) -> Batch:
        progress = np.full(len(keys), self._schedule.progress(self._step), np.float32)
        placed = sharding.place_batch((keys, progress), self._mesh)
        return Batch(frames, placed[0], placed[1], self._schedule.phase(self._step), found)


class OneVideo:
    """A task for the training loop that draws every clip from one video."""

    constants = ()

    def __init__(self, config: ConfigDict, video: np.ndarray, mesh: Mesh) -> None:
        self._config, self._video, self._mesh = config, video, mesh
        learner = Learner.of(config)
        self.init, self.loss, self._model = learner.init, learner.loss, learner.model
        self._schedule = Schedule.of(config, border=0)
        self.optimizer_settings = self._schedule.optimizer_settings

    def batches(self, steps: range) -> Generator[Batch]:
        config, clips = self._config, self._config.batch_size
        for step in steps:
            rng = np.random.default_rng([config.seed, step])
            chosen = [
                spaced_frames(rng, len(self._video), config.data.frames, 1) for _ in range(clips)
            ]
            keys = rng.integers(2**32, size=(clips, 2), dtype=np.uint32)
            progress = np.full(clips, RAMP, np.float32)  # By then no term is still ramping up.
            size = config.features.image_size
            frames = np.array([[square(self._video[t], size) for t in clip] for clip in chosen])
            arrays = frames, keys, progress, estimates(self._model, frames, config.data.threads)
            frames, keys, progress, found = sharding.place_batch(arrays, self._mesh)
            yield Batch(frames, keys, progress, self._schedule.phase(step), found)

    def evaluate(self, params: Any) -> dict[str, float]:
        """Returns no metrics, since nothing is held out."""
        return {}


def adapt(model: Trained, video: np.ndarray, steps: int, options: ConfigDict) -> Trained:
    """Returns a copy of a model that has been trained further on one video.

    Args:
        model: The model to start from.
        video: The frames, uint8 [T, H, W, 3]. They must fill at least one clip. Training sees
            their central squares.
        steps: The number of training steps.
        options: A config's `adapt` section, with the learning rate and the batch size.

    Raises:
        KeyboardInterrupt: If a signal stopped the training early.
    """
    config = copy.deepcopy(model.config)
    config.update(steps=steps, checkpoint_every=steps, log_every=10, profile_steps=(), **options)
    config.optimizer.update(warmup_steps=round(WARM_UP * steps), hold=0.0)
    config.speed.accumulate, config.wandb = 1, ""
    mesh = sharding.make_mesh(1, config.batch_size, among=jax.local_devices()[:1])
    with tempfile.TemporaryDirectory(prefix="sdm-adapt-") as scratch:
        task, folder = OneVideo(config, video, mesh), Path(scratch)
        loop.train(task, config, mesh, folder, jax.device_get(model.params))
        if workdir.saved_step(folder) < steps:  # SIGTERM has stopped the loop early.
            raise KeyboardInterrupt
        return dataclasses.replace(model, params=trained.restore(folder, config, steps))
