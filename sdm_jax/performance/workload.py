"""A config's training step with no data: on shapes, or on random clips."""

import copy
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from ml_collections import ConfigDict

from sdm_jax.backbones.architectures import architecture, map_shape
from sdm_jax.backbones.vit import param_shapes
from sdm_jax.config import is_scr4tch
from sdm_jax.data.batch import (
    AnyBatch,
    Batch,
    FrameBatch,
    count_bytes,
    feature_fields,
    frame_fields,
)
from sdm_jax.data.shares import planned_labels
from sdm_jax.learner import Learner
from sdm_jax.performance import counting
from sdm_jax.training import sharding
from sdm_jax.training.optimizer import Optimizer
from sdm_jax.training.step import Trainer


class Workload:
    """SDM's. `workload_of` suits any config."""

    # For counting. In bfloat16, the trace holds a gradient for the features, which is then dropped.
    PLAIN: ClassVar[dict[str, Any]] = {
        "speed.flash_attention": False,
        "speed.remat": False,
        "optimizer.name": "adamw",
        "model.dtype": "float32",
    }

    def __init__(self, config: ConfigDict, devices: Sequence[Any]) -> None:
        self.config, self._devices = config, devices
        accumulate = config.speed.accumulate
        self.mesh = sharding.make_mesh(config.mesh.fsdp, config.batch_size, accumulate, devices)
        optimizer = Optimizer(config.learning_rate, config.steps, **config.optimizer).build()
        self.trainer = Trainer(
            self.learner.init, self.learner.loss, optimizer, self.mesh, accumulate
        )

    def changed(self, overrides: dict[str, Any]) -> "Workload":
        config = copy.deepcopy(self.config)
        config.update_from_flattened_dict(overrides)
        return type(self)(config, self._devices)

    @functools.cached_property
    def labels(self) -> tuple[int, ...]:
        return planned_labels(self.config)

    @functools.cached_property
    def learner(self) -> Learner:
        return Learner.of(self.config, architecture(self.config.features), self.labels, self.mesh)

    @property
    def fields(self) -> Sequence[jax.ShapeDtypeStruct]:
        """Of one frame."""
        if self.config.data.feed == "frames":
            return frame_fields(self.config.features.image_size)
        return feature_fields(*map_shape(self.config.features, self.learner.vit))

    @property
    def feeds(self) -> dict[str, tuple[int, int]]:
        """The bytes of a frame that each possible feed reads, and that it stores."""
        features = count_bytes(feature_fields(*map_shape(self.config.features, self.learner.vit)))
        images = count_bytes(frame_fields(self.config.features.image_size))
        pooled = 2 * 4 * self.learner.vit.channels
        return dict(features=(features, features + pooled), frames=(images, images))

    @property
    def skips_unneeded_work(self) -> bool:
        return self.learner.pattern is not None

    @functools.cached_property
    def shapes(self) -> tuple[Any, ...]:
        """The step's arguments: the state, a batch and any constants."""
        batch, constants = self._inputs()

        def placed(tree: Any, spec: PartitionSpec) -> Any:
            return jax.tree.map(lambda x: x.update(sharding=NamedSharding(self.mesh, spec)), tree)

        inputs = placed(batch, sharding.BY_CLIP), *placed(constants, PartitionSpec())
        return self.trainer.shapes, *inputs

    @functools.cached_property
    def traced(self) -> jax.stages.Traced:
        return self.trainer.step.trace(*self.shapes)

    @functools.cached_property
    def flops(self) -> dict[str, float]:
        """Per clip and by stage: the matmuls of the loss and its gradient, none counted twice."""
        counts = counting.flops_by_stage(self.changed(self.PLAIN).traced.jaxpr.jaxpr)
        clips = self.config.batch_size / self.mesh.size
        return {stage: count / clips for stage, count in counts.items()}

    def random_batch(self) -> AnyBatch:
        """On the host. Features have a variance near 1."""
        rng, (*arrays, _) = np.random.default_rng(0), self.shapes[1]
        values = [
            np.full(x.shape, 1 / 74, x.dtype)
            if x.dtype == np.float32
            else np.frombuffer(bytearray(rng.bytes(x.size)), x.dtype).reshape(x.shape)
            for x in arrays
        ]
        labels = np.resize(np.array(self.labels, np.int32), self.config.batch_size)
        return self.shapes[1]._make([*values, labels])

    def _inputs(self) -> tuple[Any, list[Any]]:
        clips, frames = self.config.batch_size, self.config.data.frames
        arrays = [x.update(shape=(clips, frames, *x.shape)) for x in self.fields]
        arrays.append(jax.ShapeDtypeStruct((clips,), np.int32))
        if self.config.data.feed == "frames":
            return FrameBatch._make(arrays), [param_shapes(self.learner.vit.clone(flash=False))]
        return Batch._make(arrays), []


def workload_of(config: ConfigDict, devices: Sequence[Any]) -> Workload:
    if not is_scr4tch(config):
        return Workload(config, devices)
    from sdm_jax.scr4tch.workload import Scr4tchWorkload  # which builds on this module

    return Scr4tchWorkload(config, devices)


class RunningStep:
    """Steps a fresh state on one random batch."""

    def __init__(self, workload: Workload) -> None:
        self.program = workload.traced.lower().compile()
        self._workload = workload

    def __call__(self) -> None:
        state, *inputs = self._arguments
        self._arguments[0], _ = self.program(state, *inputs)

    def wait(self) -> None:
        jax.block_until_ready(self._arguments)

    @functools.cached_property
    def _arguments(self) -> list[Any]:
        workload, rng = self._workload, np.random.default_rng(0)
        constants = jax.tree.map(
            lambda x: rng.standard_normal(x.shape, np.float32) / 50, workload.shapes[2:]
        )
        return [
            workload.trainer.init(jax.random.key(0)),
            sharding.place_batch(workload.random_batch(), workload.mesh),
            *sharding.replicate(constants, workload.mesh),
        ]


def device_bytes(program: jax.stages.Compiled) -> int:
    """What one device needs for a step: its state, a batch and the compiler's own buffers."""
    memory: Any = program.memory_analysis()
    kept = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return kept + memory.temp_size_in_bytes
