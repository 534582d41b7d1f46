"""Describes Scr4tch's training step without data, for `sdm plan`, `bench` and `profile`."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from ml_collections import ConfigDict

from sdm_jax.scr4tch.cues import MEDIAN_DEPTH, Estimate
from sdm_jax.scr4tch.geometry import IDENTITY_QUATERNION, Camera
from sdm_jax.scr4tch.loss import Batch, Learner
from sdm_jax.scr4tch.parts import Phase, Schedule
from sdm_jax.training.workload import Workload


class Scr4tchWorkload(Workload):
    """Scr4tch's training step in its heaviest phase, unless `config.phase` names another."""

    @classmethod
    def in_phase(cls, config: ConfigDict, devices: Sequence[Any], phase: Phase) -> Self:
        return cls(ConfigDict(config.to_dict() | dict(phase=phase)), devices)

    @classmethod
    def of_run(cls, config: ConfigDict, record: dict[str, Any], devices: Sequence[Any]) -> Self:
        schedule = Schedule.of(config, record["border"])
        last_traced = max(config.profile_steps, default=config.steps)
        return cls.in_phase(config, devices, schedule.phase(last_traced - 1))

    @functools.cached_property
    def learner(self) -> Any:
        return Learner.of(self.config)

    @property
    def optimizer_settings(self) -> dict[str, Any]:
        return Schedule.of(self.config, border=0).optimizer_settings

    def streamed(self, name: str) -> Any:
        from sdm_jax.scr4tch.synthetic import RenderedSource  # It needs the data libraries.

        return RenderedSource(name, self.config).streamed(self.config)

    def random_batch(self) -> Any:
        rng = np.random.default_rng(0)
        frames, keys, progress, *_ = jax.tree.leaves(self.shapes[1])
        return Batch(
            rng.integers(256, size=frames.shape, dtype=np.uint8),
            rng.integers(2**32, size=keys.shape, dtype=np.uint32),
            np.full(progress.shape, 0.5, np.float32),
            self.shapes[1].phase,
            self._still_estimates(),
        )

    def inputs(self) -> tuple[Any, list[Any]]:
        config, shaped = self.config, jax.ShapeDtypeStruct
        clips, size = config.batch_size, config.features.image_size
        frames = shaped((clips, config.data.frames, size, size, 3), np.uint8)
        keys, progress = shaped((clips, 2), np.uint32), shaped((clips,), np.float32)
        found = jax.tree.map(lambda x: shaped(x.shape, x.dtype), self._still_estimates())
        return Batch(frames, keys, progress, config.get("phase", Phase.RENDERED), found), []

    def _still_estimates(self) -> Estimate | None:
        """Returns a batch of estimates of a flat, grey and still scene, if the model takes any."""
        model, views = self.learner.model, (self.config.batch_size, self.config.data.frames)
        if not model.matching:
            return None

        def filled(value: Any, *shape: int) -> Any:
            return np.broadcast_to(np.float32(value), (*views, *shape))

        pixels = model.image_size, model.image_size
        return Estimate(
            cameras=Camera(filled(IDENTITY_QUATERNION, 4), filled(0, 3), filled(1)),
            images=filled(0.5, *pixels, 3),
            disparity=filled(1 / MEDIAN_DEPTH, *pixels),
            certainty=filled(1, *pixels),
            mask_logits=filled(0, *pixels),
            moves=filled(0, model.contexts, *pixels, 3),
        )


WORKLOAD = Scr4tchWorkload
