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
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from ml_collections import ConfigDict

from sdm_jax.backbones.backbone import Backbone
from sdm_jax.data import mix, pipeline
from sdm_jax.data.batch import AnyBatch
from sdm_jax.data.mix import Stream, Window
from sdm_jax.data.pipeline import Buffers
from sdm_jax.data.sources.source import Source
from sdm_jax.labels import Label
from sdm_jax.scenes.streaming import Streamed
from sdm_jax.sdm import priors, ridge
from sdm_jax.sdm.learner import Learner
from sdm_jax.sdm.model import Params, Tokens
from sdm_jax.training import held_out, sharding
from sdm_jax.training.step import op_by_op

PRIOR_CLIPS = 64  # The priors' principal components are those of so many frames.
PLATEAU_OVER = 20_000  # steps; several times the plateau of the runs in docs/results.md
LEAST_LEAD = 0.01  # Tokens that hold motion lower the loss of shuffled ones by more than this.
UNLEARNED_ERROR = 0.9  # for the probe's errors, where 1 is chance
NOT_LEARNING = (
    "Step %d: the run does not seem to learn, as its tokens are no better than shuffled ones. "
    "docs/results.md gives the errors to expect. Check that the clips move at config.features.fps, "
    "and try another config.learning_rate."
)

log = logging.getLogger(__name__)


class SdmTask:
    """Gives the training loop SDM's initial weights, its loss, its batches and its evaluation.

    The evaluation also probes the tokens on each of `sources` that knows its clips' true motion.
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
        self._buffers, self._warned = Buffers(), False
        self._motions: dict[Stream, np.ndarray] = {}  # the truth of the clips that are probed
        self.sampler = mix.Sampler(streams, config.batch_size, config.data.frames, config.seed)
        self.learner = Learner.of(config, backbone.vit, self.sampler.labels, mesh)
        self._diagnose = jax.jit(functools.partial(self.learner.diagnose, tokens=True))
        self.constants: tuple[Any, ...] = ()
        if config.data.feed == "frames":
            self.constants = (sharding.replicate(self.learner.frozen(backbone.params), mesh),)

    def init(self, key: jax.Array) -> Params:
        return self.learner.init(key)

    def weights_with_priors(self) -> Params:
        """Returns first weights with our priors, which are fitted to the run's first clips."""
        config, model, size = self._config, self.learner.model, self._config.batch_size
        windows = [self.sampler.window(*divmod(i, size)) for i in range(PRIOR_CLIPS)]
        first_frames = jax.jit(self.learner.first_frames)
        features = self._measure(
            lambda x: dict(f=first_frames(x, *self.constants)), windows, "Fitting the priors"
        )["f"]
        axes = priors.principal_axes(features, model.width, model.grid[1])
        axes = multihost_utils.broadcast_one_to_all(axes)  # Hosts may round differently.
        params = op_by_op(self.init, jax.random.key(config.seed))
        return priors.Priors(model, config.learning_rate)(params, jax.device_get(axes))

    def loss(self, params: Params, batch: AnyBatch, *constants: Any) -> jax.Array:
        return self.learner.loss(params, batch, *constants)

    def batches(self, steps: range) -> Generator[AnyBatch]:
        return self._read(self.sampler.window, steps, self._config.batch_size)

    def evaluate(self, params: Params) -> dict[str, float]:
        """Returns the held-out losses and the probe's errors, averaged with the weights of the mix.

        There is a mean over all sources and, if there are several, a mean for each source.
        """
        by_name: dict[str, dict[Stream, float]] = collections.defaultdict(dict)
        for stream in self._streams:
            for name, x in (self._losses(params, stream) | self._probe(params, stream)).items():
                by_name[name][stream] = x
        metrics, several = {}, len({s.table.source for s in self._streams}) > 1
        for name, values in by_name.items():
            groups = collections.defaultdict(list, {name: list(values)})
            for stream in values if several else ():
                groups[f"{name}/{stream.table.source}"].append(stream)
            for key, group in groups.items():
                shares = [stream.share for stream in group]
                metrics[key] = statistics.fmean(map(values.__getitem__, group), weights=shares)
        return metrics

    def review(self, step: int, metrics: dict[str, float]) -> None:
        """Warns, once, if the run is far past the plateau and its tokens still hold no motion."""
        if step < PLATEAU_OVER or self._warned or "held_out_loss" not in metrics:
            return
        lead = 1 - metrics["held_out_loss"] / max(metrics["held_out_shuffled"], 1e-12)
        errors = [x for name, x in metrics.items() if name.startswith("probe_")]
        if lead < LEAST_LEAD or min(errors, default=0) > UNLEARNED_ERROR:
            self._warned = True
            log.warning(NOT_LEARNING, step)

    def _losses(self, params: Params, stream: Stream) -> dict[str, float]:
        """Returns the mean losses of one stream's held-out clips.

        Tokens are shuffled only within the stream, so knowing a clip's kind gives the model no lead
        over the shuffled baseline.
        """
        source_weight = sum(s.share for s in self._streams if s.table is stream.table)
        limit = max(math.ceil(self._config.eval_clips * stream.share / source_weight), 2)
        windows = mix.held_out_windows(stream, self._config.data.frames, limit)
        found = self._diagnosed(params, windows)
        return {
            f"held_out_{k}": float(x.mean()) for k, x in found.items() if k not in Tokens._fields
        }

    def _probe(self, params: Params, stream: Stream) -> dict[str, float]:
        """Returns `ridge.probe_errors`, if both camera and object move and the source knows how."""
        source = self._labelled.get(stream.table.source)
        if not (source and stream.label == Label.UNLABELLED and len(stream.held_out)):
            return {}
        fitted = stream.training[: 2 * self._config.eval_clips]
        videos = [*map(int, fitted), *map(int, stream.held_out[: self._config.eval_clips])]
        if stream not in self._motions:
            self._motions[stream] = _true_motions(source, stream, videos, self._config.data.frames)
        found = self._diagnosed(params, [Window(stream, video, 0) for video in videos])
        tokens = {name: found[name] for name in Tokens._fields}
        return ridge.probe_errors(
            tokens, self._motions[stream], np.arange(len(videos)) < len(fitted)
        )

    def _diagnosed(self, params: Params, windows: Sequence[Window]) -> dict[str, np.ndarray]:
        """Returns each clip's losses and tokens."""
        return self._measure(lambda x: self._diagnose(params, x, *self.constants), windows)

    def _measure(
        self, measure: Callable, windows: Sequence[Window], title: str = "Evaluating"
    ) -> dict[str, np.ndarray]:
        size = max(self._config.batch_size // self._config.speed.accumulate, 2)
        return held_out.for_each_clip(windows, size, self._read, measure, title)

    def _read(
        self, window: Callable[[int, int], Window], steps: range, batch_size: int
    ) -> Generator[AnyBatch]:
        shape, threads = (batch_size, self._config.data.frames), self._config.data.threads
        by_clip = sharding.by_clip(self._mesh)
        return pipeline.stream_batches(
            window, steps, shape, by_clip, threads, buffers=self._buffers
        )


def _true_motions(source: Source, stream: Stream, videos: list[int], frames: int) -> np.ndarray:
    """Returns the motion [M, S, 9] in the first `frames` of each video.

    A motion that cannot be read is NaN. Its clip stays, since all hosts must run the same batches.
    """
    table, motion = stream.table, np.full((len(videos), frames - 1, 9), np.nan)
    for row, video in enumerate(videos):
        if isinstance(table, Streamed):
            known = table.true_motion(video)
        else:
            known = source.true_motion(table.names[video])
        if known is not None:
            motion[row] = known[: frames - 1]
    if lost := np.isnan(motion[:, 0, 0]).sum():
        log.warning(
            "%s: %d of the probe's %d scenes lack their metadata, and are left out.",
            *(source.name, lost, len(videos)),
        )
    return motion
