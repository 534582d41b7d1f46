"""SDM as a task for the training loop: its weights, loss, batches and held-out metrics."""

import collections
import functools
import math
import statistics
from collections.abc import Callable, Generator, Sequence
from typing import Any

import jax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from sdm_jax.backbones.backbone import Backbone
from sdm_jax.data import pipeline
from sdm_jax.data.batch import AnyBatch
from sdm_jax.data.mix import Stream
from sdm_jax.data.pipeline import Window
from sdm_jax.sdm.learner import Learner
from sdm_jax.sdm.model import Params
from sdm_jax.training import held_out, sharding


class SdmTask:
    """Gives the training loop SDM's initial weights, its loss, its batches and its evaluation."""

    def __init__(
        self, config: ConfigDict, streams: Sequence[Stream], mesh: Mesh, backbone: Backbone
    ) -> None:
        self._config, self._streams, self._mesh = config, streams, mesh
        self.sampler = pipeline.Sampler(streams, config.batch_size, config.data.frames, config.seed)
        self.learner = Learner.of(config, backbone.vit, self.sampler.labels, mesh)
        self._diagnose = jax.jit(self.learner.diagnose)
        backbone_in_step = config.data.feed == "frames"
        self.constants = (sharding.replicate(backbone.params, mesh),) if backbone_in_step else ()

    def init(self, key: jax.Array) -> Params:
        return self.learner.init(key)

    def loss(self, params: Params, batch: AnyBatch, *constants: Any) -> jax.Array:
        return self.learner.loss(params, batch, *constants)

    def batches(self, steps: range) -> Generator[AnyBatch]:
        return self._read(self.sampler.window, steps, self._config.batch_size)

    def evaluate(self, params: Params) -> dict[str, float]:
        """Returns the held-out losses, averaged with the weights of the data mix.

        There is a mean over all sources and, if there are several, a mean for each source.
        """
        by_stream = {}
        for stream in self._streams:
            if losses := self._evaluate_stream(params, stream):
                by_stream[stream] = losses
        groups = collections.defaultdict(list)
        for stream in by_stream:
            groups[""].append(stream)
            if len({s.table.source for s in self._streams}) > 1:
                groups[f"/{stream.table.source}"].append(stream)
        metrics = {}
        for suffix, group in groups.items():
            weights = [stream.share for stream in group]
            for name in by_stream[group[0]]:
                values = [by_stream[stream][name] for stream in group]
                metrics[f"held_out_{name}{suffix}"] = statistics.fmean(values, weights=weights)
        return metrics

    def _evaluate_stream(self, params: Params, stream: Stream) -> dict[str, float]:
        """Returns the mean losses of one stream's held-out clips.

        Tokens are shuffled only within the stream, so knowing a clip's kind gives the model no lead
        over the shuffled baseline.
        """
        source_weight = sum(s.share for s in self._streams if s.table is stream.table)
        limit = max(math.ceil(self._config.eval_clips * stream.share / source_weight), 2)
        windows = pipeline.held_out_windows(stream, self._config.data.frames, limit)
        size = max(self._config.batch_size // self._config.speed.accumulate, 2)
        return held_out.mean_losses(
            windows, size, self._read, lambda batch: self._diagnose(params, batch, *self.constants)
        )

    def _read(
        self, window: Callable[[int, int], Window], steps: range, batch_size: int
    ) -> Generator[AnyBatch]:
        slots = sharding.local_slots(self._mesh, batch_size)
        return pipeline.stream_batches(
            lambda step: [window(step, slot) for slot in slots],
            steps,
            self._config.data.frames,
            functools.partial(sharding.place_batch, mesh=self._mesh),
            self._config.data.threads,
        )
