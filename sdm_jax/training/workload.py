"""Builds a config's training step without its data, to count, compile or time it."""

import abc
import copy
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from ml_collections import ConfigDict

from sdm_jax.config.models import model_of
from sdm_jax.data.batch import count_bytes, frame_fields
from sdm_jax.data.shares import shares, streamed_names
from sdm_jax.training import sharding
from sdm_jax.training.optimizer import Optimizer
from sdm_jax.training.step import Trainer


class Workload(abc.ABC):
    """A model's training step on some devices, described by shapes alone."""

    # Overrides under which the traced step holds every matmul once, so that they can be counted.
    PLAIN: ClassVar[dict[str, Any]] = {"speed.remat": False, "optimizer.name": "adamw"}

    def __init__(self, config: ConfigDict, devices: Sequence[Any], **parts: Any) -> None:
        """`parts` are a subclass's further arguments, which `changed` passes on."""
        self.config, self._devices, self._parts = config, devices, parts
        self.mesh = sharding.make_mesh(
            config.mesh.fsdp, config.batch_size, config.speed.accumulate, among=devices
        )
        self.accumulate = sharding.microbatches(config, self.mesh.size)
        self.optimizer = Optimizer.of(config, self)
        self.schedule = self.optimizer.schedule

    @functools.cached_property
    def trainer(self) -> Trainer:
        learner = self.learner
        return Trainer(
            learner.init, learner.loss, self.optimizer.build(), self.mesh, self.accumulate
        )

    @classmethod
    def of_run(cls, config: ConfigDict, record: dict[str, Any], devices: Sequence[Any]) -> Self:
        """Returns the step that was traced in the run with this config and record."""
        return cls(config, devices)

    @classmethod
    def of_clips(
        cls, config: ConfigDict, clips: int, overrides: dict[str, Any] | None = None
    ) -> Self:
        """Returns the step on the first device alone, with this many clips in one microbatch."""
        config = copy.deepcopy(config)
        config.batch_size, config.mesh.fsdp, config.speed.accumulate = clips, 1, 1
        config.update_from_flattened_dict(overrides or {})
        return cls(config, jax.devices()[:1])

    @property
    @abc.abstractmethod
    def learner(self) -> Any:
        """An object with the `init` and the `loss` of the model's training task."""

    @abc.abstractmethod
    def inputs(self) -> tuple[Any, list[Any]]:
        """Returns the shapes of a whole batch, and those of the task's constants."""

    @abc.abstractmethod
    def random_batch(self) -> Any:
        """Returns a batch of plausible values, on the host."""

    def random_constants(self) -> list[Any]:
        """Returns small random values for the task's constants, on the host."""
        rng = np.random.default_rng(0)
        return jax.tree.map(
            lambda x: (rng.standard_normal(x.shape, np.float32) / 50).astype(x.dtype),
            self.inputs()[1],
        )

    @property
    def feeds(self) -> dict[str, tuple[int, int]]:
        """For each feed that the model has, the bytes of a frame that it reads and stores."""
        frame = count_bytes(frame_fields(self.config.features.image_size))
        return dict(frames=(frame, frame))

    @property
    def backbone_flops(self) -> float:
        """The FLOPs of any frozen backbone, for one frame."""
        return 0

    def streamed(self, name: str) -> Any:
        """Returns the `Streamed` form of a source in `shares.STREAMED`."""
        raise NotImplementedError(name)

    def rendering(self) -> dict[str, jax.stages.Traced]:
        """Returns the programs that render one device's streamed scenes for a step, by source."""
        config, device = self.config, self.mesh.devices.flat[0]
        clips = {x: shares(config)[x] * config.batch_size for x in streamed_names(config)}
        return {
            name: self.streamed(name).traced(
                -(-count // self.mesh.size), config.data.frames, device
            )
            for name, count in clips.items()
        }

    @property
    def skips_unneeded_work(self) -> bool:
        """Whether the step leaves out all work that no clip's loss needs."""
        return True

    def changed(self, overrides: dict[str, Any]) -> Self:
        """Returns the same workload with some keys overridden, none of them in `features`."""
        config = copy.deepcopy(self.config)
        config.update_from_flattened_dict(overrides)
        return type(self)(config, self._devices, **self._parts)

    @functools.cached_property
    def plain(self) -> Self:
        """The same workload under the overrides in PLAIN."""
        plain = self.changed(self.PLAIN)
        same = plain.learner == self.learner and plain.config.optimizer == self.config.optimizer
        return self if same else plain  # Then one trace serves both.

    @functools.cached_property
    def shapes(self) -> tuple[Any, ...]:
        """The shapes and shardings of the step's arguments: the state, a batch, any constants."""
        batch, constants = self.inputs()

        def placed(tree: Any, spec: PartitionSpec) -> Any:
            return jax.tree.map(lambda x: x.update(sharding=NamedSharding(self.mesh, spec)), tree)

        inputs = placed(batch, sharding.BY_CLIP), *placed(constants, PartitionSpec())
        return self.trainer.shapes, *inputs

    @functools.cached_property
    def traced(self) -> jax.stages.Traced:
        whole = NamedSharding(self.mesh, PartitionSpec())
        schedule = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), self.schedule
        )
        return self.trainer.step.trace(*self.shapes, **schedule)


def workload_class(config: ConfigDict) -> type[Workload]:
    """Returns the `Workload` of the model that a config names."""
    return model_of(config).entry_point("workload:WORKLOAD")


def workload_of(config: ConfigDict, devices: Sequence[Any]) -> Workload:
    """Returns a config's training step on `devices`."""
    return workload_class(config)(config, devices)


class RunningStep:
    """A compiled step. Each call starts it once more on a batch, by default a random one.

    Args:
        workload: The step to compile.
        options: Values for XLA's flags, by name, for this program alone.
    """

    def __init__(self, workload: Workload, options: dict[str, Any] | None = None) -> None:
        self.program = workload.traced.lower().compile(options or None)
        self.workload = workload

    def __call__(self, batch: Any = None) -> None:
        state, fixed, *constants, schedule = self._arguments
        self._arguments[0], _ = self.program(
            state, fixed if batch is None else batch, *constants, **schedule
        )

    def wait(self) -> None:
        """Waits until every step that was started has finished."""
        jax.block_until_ready(self._arguments)

    def release(self) -> None:
        """Frees the state and the batch. A later call makes them anew."""
        vars(self).pop("_arguments", None)

    @functools.cached_property
    def _arguments(self) -> list[Any]:
        workload = self.workload
        return [
            workload.trainer.init(jax.random.key(0)),
            sharding.place_batch(workload.random_batch(), workload.mesh),
            *sharding.replicate(workload.random_constants(), workload.mesh),
            sharding.replicate(workload.schedule, workload.mesh),
        ]


def device_bytes(program: jax.stages.Compiled) -> int:
    """Returns the bytes that one device needs: its state, a batch and the compiler's buffers."""
    memory: Any = program.memory_analysis()
    kept = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return kept + memory.temp_size_in_bytes
