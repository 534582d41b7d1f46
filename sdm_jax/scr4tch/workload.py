"""Scr4tch's training step with no data, for `sdm plan`, `bench` and `profile`."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from ml_collections import ConfigDict

from sdm_jax.data.batch import count_bytes, frame_fields
from sdm_jax.performance.workload import Workload
from sdm_jax.scr4tch.learner import Batch, Learner
from sdm_jax.scr4tch.schedule import Phase


class Scr4tchWorkload(Workload):
    """In its heaviest phase, unless `config.phase` names another."""

    PLAIN: ClassVar[dict[str, Any]] = {"speed.remat": False, "optimizer.name": "adamw"}

    @classmethod
    def in_phase(cls, config: ConfigDict, devices: Sequence[Any], phase: Phase) -> Workload:
        return cls(ConfigDict(config.to_dict() | dict(phase=phase)), devices)

    @functools.cached_property
    def learner(self) -> Any:
        return Learner.of(self.config)

    @property
    def feeds(self) -> dict[str, tuple[int, int]]:
        frame = count_bytes(frame_fields(self.config.features.image_size))
        return dict(frames=(frame, frame))

    @property
    def skips_unneeded_work(self) -> bool:
        """No clip has a label that would make any work unneeded."""
        return True

    def random_batch(self) -> Any:
        rng, (frames, keys, progress) = np.random.default_rng(0), jax.tree.leaves(self.shapes[1])
        return Batch(
            rng.integers(256, size=frames.shape, dtype=np.uint8),
            rng.integers(2**32, size=keys.shape, dtype=np.uint32),
            np.full(progress.shape, 0.5, np.float32),
            self.shapes[1].phase,
        )

    def _inputs(self) -> tuple[Any, list[Any]]:
        config, shaped = self.config, jax.ShapeDtypeStruct
        clips, size = config.batch_size, config.features.image_size
        frames = shaped((clips, config.data.frames, size, size, 3), np.uint8)
        keys, progress = shaped((clips, 2), np.uint32), shaped((clips,), np.float32)
        return Batch(frames, keys, progress, config.get("phase", Phase.RENDERED)), []
