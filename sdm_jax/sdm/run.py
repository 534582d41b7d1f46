"""How a run of SDM is set up: its sources, its frozen features, and any model it starts from."""

import logging
from collections.abc import Sequence
from pathlib import Path

import jax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from sdm_jax.backbones.backbone import Backbone
from sdm_jax.config import chosen_keys, flatten
from sdm_jax.data import feeds, prepare
from sdm_jax.data.mix import Stream
from sdm_jax.data.projection import Projection
from sdm_jax.data.shares import check_clip_length, shares
from sdm_jax.data.sources import kubric, procedural, registry
from sdm_jax.data.sources.registry import needs_substitute
from sdm_jax.data.sources.source import Source
from sdm_jax.data.store import Store
from sdm_jax.errors import UserError
from sdm_jax.scenes.synthetic.recipe import PROBE_SPLITS, SPLITS
from sdm_jax.sdm import loading, priors, probe_results, run_readouts
from sdm_jax.sdm.exports import describe
from sdm_jax.sdm.model import SDM
from sdm_jax.sdm.task import SdmTask
from sdm_jax.sdm.trained import Encoder
from sdm_jax.training import hosts
from sdm_jax.training.run import Record, Run, Start
from sdm_jax.training.workdir import ANOTHER, saved_step

log = logging.getLogger(__name__)


class SdmRun(Run):
    """A training run of SDM.

    If the config names a model in `init_from`, creating the run changes the config to that model's
    shape and features.
    """

    # A change to any of these makes another run. The backbone and videos are compared by content.
    FIXED = (
        *("init_from", "seed", "batch_size", "model", "loss", "optimizer.name"),
        *("features.image_size", "features.fps", "features.projection", "features.brightness"),
        *("data.frames", "data.kinds", "data.skip_cuts"),
    )

    def __init__(self, config: ConfigDict, workdir: Path | None = None) -> None:
        super().__init__(config, workdir)
        self._parent = inherit(config, workdir)

    def sources(self) -> list[Source]:
        """Opens the sources, after settling the mix and before settling the feed."""
        config, earlier = self.config, self.earlier
        self._substitute = registry.PAPERS_MIX in earlier if earlier else needs_substitute(config)
        if self._substitute:
            if "data.mix" not in chosen_keys(config):
                config.data.mix = registry.SUBSTITUTE_MIX
            log.warning(registry.SUBSTITUTE_NOTICE, " and ".join(shares(config)))
        self._sources = registry.training_sources(config)
        backbone = self._parent.backbone if self._parent else prepare.open_backbone(config)
        if (feed := config.data.feed) == feeds.AUTO:
            sizes = prepare.feature_bytes(config, self._sources, backbone)
            feed, reason = feeds.choose_feed(config, sizes)
            log.info("The feed is %s, because %s.", feed, reason)
        feeds.set_feed(config, feed, jax.default_backend())
        self._backbone = backbone.with_dtype(config.features.dtype)
        return self._sources

    def features(self) -> tuple[Backbone, Projection | None]:
        if not ((earlier := self.earlier) and self.workdir):
            return self._backbone, self._parent.projection if self._parent else None
        if saved_step(self.workdir):  # The record goes on saying how the weights began.
            self.config.initialisation.update(earlier["config"]["initialisation"])
        if earlier["features"]["backbone"] != self._backbone.digest:
            before = earlier["config"]["features"]
            raise UserError(
                f"{self.workdir}: holds a run on other features, from {before['backbone']} with "
                f"blocks {before['blocks'] or 'all'}. Change config.features back, or {ANOTHER}."
            )
        return self._backbone, loading.read_projection(self.workdir, self.config)

    def kinds(self) -> Sequence[int]:
        return self.config.data.kinds

    def facts(self, store: Store | None) -> Record:
        digests = loading.digests(self._backbone, store.projection if store else None)
        return dict(features=digests) | ({registry.PAPERS_MIX: False} if self._substitute else {})

    def start(self, store: Store | None, streams: Sequence[Stream], mesh: Mesh) -> Start:
        workdir, parent, earlier = self.workdir, self._parent, self.earlier
        assert workdir
        task = SdmTask(self.config, streams, mesh, self._backbone, self._sources)
        step = saved_step(workdir)
        if hosts.is_first() and not earlier:
            self._backbone.save(workdir / loading.BACKBONE)
            if store and store.projection:
                store.projection.save(workdir / loading.PROJECTION)
        if hosts.is_first() and step < self.config.steps:
            probe_results.mark_stale_after(workdir, step)

        if earlier and step:  # Once a run has a checkpoint, `parent` is the run itself.
            return Start(task, {key: earlier.get(key) for key in ("parent", "had_readouts")})
        if not parent:
            options, model = self.config.initialisation, task.learner.model
            options.priors = options.priors and _priors_suit(self.config, model)
            first = task.weights_with_priors() if options.priors else None
            return Start(task, dict(parent=None, had_readouts=False), first)
        self.config.initialisation.priors = False
        if hosts.is_first():  # The new readouts will start from these.
            readouts = {of: x for of, x in parent.probes.items() if x.network}
            run_readouts.save(workdir, parent.digest, readouts)
        record = dict(parent=describe(parent), had_readouts=bool(parent.probes))
        return Start(task, record, jax.device_get(parent.params))

    def render(self, worker: int, workers: int) -> int:
        """Renders the clips that fall to one of several workers, and returns how many it rendered.

        Sources that are not rendered are neither opened nor downloaded.
        """
        check_clip_length(config := self.config)
        mix, count = shares(config), 0
        if config.data.tfds.export:
            count += _export(config, workers)
        if "synthetic" in mix:
            count += procedural.synthetic(config).render(worker, workers)
        if "world" in mix:
            count += sum(clips.render(worker, workers) for clips in procedural.world(config).splits)
        if "kubric" in mix:
            splits = PROBE_SPLITS if config.data.kubric.folder else SPLITS
            count += kubric.scenes_of(config, splits).render(worker, workers)
        return count


def _export(config: ConfigDict, workers: int) -> int:
    """Writes the ray-cast clips as a TFDS dataset, and returns how many it had to render first."""
    from sdm_jax.data.tfds.builder import export  # This needs an optional extra.

    if workers != 1:
        raise UserError(
            "config.data.tfds.export: one process writes a dataset. Render with several workers "
            "first, and then export without --workers."
        )
    source = procedural.synthetic(config)
    count = source.render()
    folder = export(source.splits, Path(config.data.tfds.export).expanduser())
    log.info("The TFDS dataset is in %s", folder)
    return count


RUN = SdmRun


def _priors_suit(config: ConfigDict, model: SDM) -> bool:
    """Returns whether the model can start from the priors, and logs why if it cannot."""
    ours = config.model.pair_mixing or config.model.matching or config.model.warping
    if not (suit := priors.suit(model) and not ours):
        log.info(
            "The first weights are random. The priors need the paper's extractors and "
            "predictors, with a multiple of 4 heads of at least %d channels.",
            priors.least_head_size(model),
        )
    return suit


def inherit(config: ConfigDict, workdir: Path | None = None) -> Encoder | None:
    """Loads the model to start from, if any, and copies its shape and features into the config.

    Once the run in `workdir` has a checkpoint, that is loaded in place of the original model, which
    may since have moved.

    Raises:
        UserError: If the model cannot be loaded, or the user chose a setting that differs from it.
    """
    if not config.init_from:
        return None
    try:
        resumed = workdir if workdir and saved_step(workdir) else None
        parent = loading.load_run(resumed) if resumed else loading.load(config.init_from)
    except UserError as error:
        raise UserError(f"config.init_from: {error}") from error
    given, chosen = flatten(config), chosen_keys(config)
    inherited = {}
    for key, value in flatten(parent.config).items():
        if key.startswith(("model.", "features.")) and not key.endswith(".dtype"):
            value = tuple(value) if isinstance(value, list) else value
            if key in chosen and given[key] != value:
                raise UserError(
                    f"config.{key}: is {given[key]!r}, but the model in config.init_from has "
                    f"{value!r}. Leave it out, and the model's is used."
                )
            if given[key] != value:
                inherited[key] = value
    config.update_from_flattened_dict(inherited)
    if inherited:
        log.info(
            "config.init_from sets %s", ", ".join(f"{key}={x}" for key, x in inherited.items())
        )
    return parent
