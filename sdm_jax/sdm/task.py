"""SDM as a task for the training loop: its weights, loss, batches and held-out metrics."""

import collections
import functools
import logging
import math
import statistics
from collections.abc import Callable, Generator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from sdm_jax.backbones.backbone import Backbone
from sdm_jax.data import pipeline, sampling
from sdm_jax.data.batch import AnyBatch
from sdm_jax.data.buffers import Buffers
from sdm_jax.data.mix import Stream
from sdm_jax.data.sampling import Window
from sdm_jax.data.sources.source import Source
from sdm_jax.labels import Label
from sdm_jax.scenes.streaming import Streamed
from sdm_jax.sdm import ridge
from sdm_jax.sdm.learner import Learner
from sdm_jax.sdm.model import Params, Tokens
from sdm_jax.training import held_out, sharding

log = logging.getLogger(__name__)


class SdmTask:
    """Gives the training loop SDM's initial weights, its loss, its batches and its evaluation.

    If one of `sources` knows its clips' true motion, the evaluation also probes the tokens.
    """

    def __init__(
        self,
        config: ConfigDict,
        streams: Sequence[Stream],
        mesh: Mesh,
        backbone: Backbone,
        sources: Sequence[Source] = (),
    ) -> None:
        self._labelled = {source.name: source for source in sources if source.knows_motion}
        self._config, self._streams, self._mesh = config, streams, mesh
        self._buffers = Buffers()
        self.sampler = sampling.Sampler(streams, config.batch_size, config.data.frames, config.seed)
        self.learner = Learner.of(config, backbone.vit, self.sampler.labels, mesh)
        self._diagnose = jax.jit(functools.partial(self.learner.diagnose, tokens=True))
        self.constants: tuple[Any, ...] = ()
        if config.data.feed == "frames":
            self.constants = (sharding.replicate(self.learner.frozen(backbone.params), mesh),)

    def init(self, key: jax.Array) -> Params:
        return self.learner.init(key)

    def loss(self, params: Params, batch: AnyBatch, *constants: Any) -> jax.Array:
        return self.learner.loss(params, batch, *constants)

    def batches(self, steps: range) -> Generator[AnyBatch]:
        return self._read(self.sampler.window, steps, self._config.batch_size)

    def evaluate(self, params: Params) -> dict[str, float]:
        """Returns the held-out losses, averaged with the weights of the data mix, and the probe.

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
        return metrics | self._probe(params)

    def _evaluate_stream(self, params: Params, stream: Stream) -> dict[str, float]:
        """Returns the mean losses of one stream's held-out clips.

        Tokens are shuffled only within the stream, so knowing a clip's kind gives the model no lead
        over the shuffled baseline.
        """
        source_weight = sum(s.share for s in self._streams if s.table is stream.table)
        limit = max(math.ceil(self._config.eval_clips * stream.share / source_weight), 2)
        windows = sampling.held_out_windows(stream, self._config.data.frames, limit)
        found = self._measure(params, windows)
        return {name: float(x.mean()) for name, x in found.items() if name not in Tokens._fields}

    def _probe(self, params: Params) -> dict[str, float]:
        """Returns the errors of `ridge.probe_errors`, or nothing if no clip has a known motion."""
        windows, motion, fitted = self._probe_clips
        if not windows:
            return {}
        found = self._measure(params, windows)
        return ridge.probe_errors({name: found[name] for name in Tokens._fields}, motion, fitted)

    @functools.cached_property
    def _probe_clips(self) -> tuple[list[Window], np.ndarray, np.ndarray]:
        """Lists rendered clips in which both the camera and the object move.

        Returns:
            The clips, their motion [M, S, 9], and whether each is a training clip. A motion that
            cannot be read is NaN. Its clip stays, since all hosts must run the same batches.
        """
        limit, transitions = self._config.eval_clips, self._config.data.frames - 1
        for stream in self._streams:
            source = self._labelled.get(stream.table.source)
            if source and stream.label == Label.UNLABELLED and len(stream.held_out):
                fitted = stream.training[: 2 * limit]
                videos = [*fitted, *stream.held_out[:limit]]
                motion = np.full((len(videos), transitions, 9), np.nan)
                for row, video in enumerate(videos):
                    if (known := _true_motion(source, stream, int(video))) is not None:
                        motion[row] = known[:transitions]
                if lost := np.isnan(motion[:, 0, 0]).sum():
                    log.warning(
                        "%s: %d of the probe's %d scenes lack their metadata, and are left out.",
                        *(source.name, lost, len(videos)),
                    )
                windows = [Window(stream, int(video), 0) for video in videos]
                return windows, motion, np.arange(len(videos)) < len(fitted)
        return [], np.empty(0), np.empty(0)

    def _measure(self, params: Params, windows: Sequence[Window]) -> dict[str, np.ndarray]:
        """Returns each clip's losses and tokens."""
        size = max(self._config.batch_size // self._config.speed.accumulate, 2)
        return held_out.for_each_clip(
            windows, size, self._read, lambda batch: self._diagnose(params, batch, *self.constants)
        )

    def _read(
        self, window: Callable[[int, int], Window], steps: range, batch_size: int
    ) -> Generator[AnyBatch]:
        shape, threads = (batch_size, self._config.data.frames), self._config.data.threads
        by_clip = sharding.by_clip(self._mesh)
        return pipeline.stream_batches(
            window, steps, shape, by_clip, threads, buffers=self._buffers
        )


def _true_motion(source: Source, stream: Stream, video: int) -> np.ndarray | None:
    if isinstance(stream.table, Streamed):
        return stream.table.true_motion(video)
    return source.true_motion(stream.table.names[video])
