"""`sdm train`: prepares small data, then trains or resumes."""

import logging
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from sdm_jax import finetuning, loading
from sdm_jax.calibration import saved as saved_readouts
from sdm_jax.calibration.calibrate import calibrate
from sdm_jax.data import mix, prepare
from sdm_jax.data.shares import shares
from sdm_jax.data.sources import registry
from sdm_jax.errors import UserError
from sdm_jax.export.folder import describe
from sdm_jax.probemotion import saved as probe_results
from sdm_jax.task import SdmTask
from sdm_jax.training import hosts, loop, sharding
from sdm_jax.training import workdir as workdirs

# A change to any of these makes another run. The backbone and the videos are compared by content.
FIXED = (
    *("init_from", "seed", "batch_size", "model", "loss", "optimizer.name"),
    *("features.image_size", "features.fps", "features.projection", "features.brightness"),
    *("data.frames", "data.kinds"),
)

log = logging.getLogger(__name__)


def run(config: ConfigDict, workdir: Path, **cluster: Any) -> int:
    with hosts.joined(**cluster):
        _train(config, workdir)
    if workdirs.saved_step(workdir) >= config.steps:
        log.info("The model is in %s", workdir)
    return 0


def _train(config: ConfigDict, workdir: Path) -> None:
    mesh = sharding.make_mesh(config.mesh.fsdp, config.batch_size, config.speed.accumulate)
    parent = finetuning.inherit(config, workdir)
    sources = registry.training_sources(config)
    with workdirs.writing(workdir):
        earlier = workdirs.earlier_run(workdir, loading.MODEL, config, FIXED)
        backbone, projection = finetuning.features(config, parent)
        if earlier and earlier["features"]["backbone"] != backbone.digest:
            was = earlier["config"]["features"]
            raise UserError(
                f"{workdir}: holds a run on other features, from {was['backbone']} with blocks "
                f"{was['blocks'] or 'all'}. Change config.features back, or {workdirs.ANOTHER}."
            )
        projection = loading.read_projection(workdir, config) if earlier else projection
        store = prepare.prepare(config, sources, backbone, projection)
        tables = {store.table(name): share for name, share in shares(config).items()}
        mix.report(tables, config.data.frames)
        streams = mix.make_streams(tables, config.data.kinds, config.data.frames)
        task = SdmTask(config, streams, mesh, backbone)

        facts: dict[str, Any] = dict(
            features=loading.digests(backbone, store.projection),
            data=mix.describe(tables),
        )
        if earlier:
            workdirs.check_data(workdir, earlier, facts, config.data.allow_changes)
        hosts.check_same(facts, f"{store.folder}: holds other videos or features on each host")
        if hosts.is_first() and not earlier:
            backbone.save(workdir / loading.BACKBONE)
            if store.projection:
                store.projection.save(workdir / loading.PROJECTION)
        # Once a run has a checkpoint, `parent` is the run itself.
        begun = earlier and workdirs.saved_step(workdir)
        facts["parent"] = (
            earlier.get("parent") if earlier and begun else parent and describe(parent)
        )
        facts["had_readouts"] = (
            earlier.get("had_readouts") if earlier and begun else bool(parent and parent.probes)
        )
        if hosts.is_first() and parent and not begun and parent.model.matching:
            # New ones will start from these.
            networks = {of: x for of, x in parent.probes.items() if x.network}
            saved_readouts.save(workdir, parent.digest, networks)
        initial = jax.device_get(parent.params) if parent and not begun else None
        del backbone, parent  # Their weights would hold device memory for the whole run.
        # A finished run keeps its record, which would otherwise outrun the weights.
        if hosts.is_first() and workdirs.saved_step(workdir) < config.steps:
            workdirs.write_record(workdir, loading.MODEL, config, devices=mesh.size, **facts)
            probe_results.outdate_after(workdir, workdirs.saved_step(workdir))
        loop.train(task, config, mesh, workdir, initial)
        finished = workdirs.saved_step(workdir) >= config.steps
        if finished and (config.readouts.fit or facts["had_readouts"]):
            if jax.process_count() == 1:
                calibrate(config, workdir)
            else:  # The others would give up waiting for this one.
                log.info("To fit the readouts, run the same command once more, in one process.")
