"""`sdm train` for Scr4tch: both stages, in one run."""

import logging
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from sdm_jax.data import mix, prepare
from sdm_jax.data.shares import shares
from sdm_jax.rules import SCR4TCH
from sdm_jax.scr4tch.schedule import Schedule
from sdm_jax.scr4tch.sources import training_sources
from sdm_jax.scr4tch.task import Scr4tchTask
from sdm_jax.training import hosts, loop, sharding
from sdm_jax.training import workdir as workdirs

# A change to any of these makes another run.
FIXED = (
    *("seed", "batch_size", "model", "parts", "loss", "augment"),
    *("optimizer.name", "optimizer.skip_norm", "features", "data.frames"),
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
    sources = training_sources(config)
    with workdirs.writing(workdir):
        earlier = workdirs.earlier_run(workdir, SCR4TCH, config, FIXED)
        store = prepare.prepare(config, sources, None)
        tables = {store.table(name): share for name, share in shares(config).items()}
        mix.report(tables, config.data.frames)
        streams = mix.make_streams(tables, (0, 0, 1), config.data.frames)

        saved = workdirs.saved_step(workdir)
        border = max(round(config.stages.first * config.steps), saved)
        if earlier and saved > earlier["border"]:  # More steps never lead back to stage 1.
            border = earlier["border"]
        facts = dict(data=mix.describe(tables), border=border)
        if earlier:
            workdirs.check_data(workdir, earlier, facts, config.data.allow_changes)
        hosts.check_same(facts, f"{store.folder}: holds other videos on each host")
        if hosts.is_first() and saved < config.steps:
            workdirs.write_record(workdir, SCR4TCH, config, devices=mesh.size, **facts)
        log.info("Stage 2 follows step %d.", border)
        schedule = Schedule(config.steps, border, config.stages.unrendered, config.stages.spacing)
        loop.train(Scr4tchTask(config, streams, mesh, schedule), config, mesh, workdir)
