"""Trains at test time: a short stage 2 on the adjacent frames of one video, with no labels."""

import copy
import dataclasses
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from sdm_jax.scr4tch import trained
from sdm_jax.scr4tch.framing import square
from sdm_jax.scr4tch.learner import Batch, Learner
from sdm_jax.scr4tch.loss import RAMP
from sdm_jax.scr4tch.schedule import Schedule
from sdm_jax.scr4tch.task import estimates, spaced_frames
from sdm_jax.scr4tch.trained import Trained
from sdm_jax.training import loop, sharding, workdir

WARM_UP = 0.1  # The learning rate warms up over this fraction of the steps.


class OneVideo:
    """A task for the training loop that draws every clip from one video."""

    constants = ()

    def __init__(self, config: ConfigDict, video: np.ndarray, mesh: Mesh) -> None:
        self._config, self._video, self._mesh = config, video, mesh
        learner = Learner.of(config)
        self.init, self.loss, self._model = learner.init, learner.loss, learner.model
        self._schedule = Schedule(config.steps, 0, config.stages.unrendered, (1, 1))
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
        folder = Path(scratch)
        loop.train(
            OneVideo(config, video, mesh), config, mesh, folder, jax.device_get(model.params)
        )
        if workdir.saved_step(folder) < steps:  # SIGTERM has stopped the loop early.
            raise KeyboardInterrupt
        return dataclasses.replace(model, params=trained.restore(folder, config, steps))
