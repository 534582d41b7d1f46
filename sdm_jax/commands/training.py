"""The commands of a run, in the order of their use: render, extract, train and probe."""

import logging
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from sdm_jax.config.models import model_name, model_of
from sdm_jax.data import mix, prepare
from sdm_jax.data.feeds import store_folder
from sdm_jax.data.shares import streamed_names
from sdm_jax.data.sources.source import Source
from sdm_jax.data.store import Store
from sdm_jax.errors import UserError
from sdm_jax.training import hosts
from sdm_jax.training import run as runs

log = logging.getLogger(__name__)


def render(config: ConfigDict, worker: int, workers: int) -> int:
    """Renders one worker's share. A model whose clips have no files fills its store instead."""
    if (count := runs.open_run(config).render(worker, workers)) is None:
        return extract(config, worker, workers)
    log.info("Rendered %d new clips under %s", count, config.data.root)
    return 0


def extract(config: ConfigDict, worker: int, workers: int) -> int:
    """Extracts the share of the missing videos that falls to `worker`, one of `workers`."""
    model = runs.open_run(config)
    sources = [source for source in model.sources() if source.name not in streamed_names(config)]
    for name in streamed_names(config):
        log.info("%s: is rendered during training, and needs no store.", name)
    if not sources:
        return 0
    unreadable = prepare.extract(config, sources, *model.features(), worker, workers)
    return _summarise(config, sources, unreadable, workers)


def _summarise(
    config: ConfigDict, sources: Sequence[Source], unreadable: Sequence[str], workers: int
) -> int:
    """Logs what the store holds, and returns the exit status: 2 if a video was unreadable.

    Videos that are too short are only named. They are stored, for runs with shorter clips.
    """
    store = Store.open(store_folder(config))
    finished = (source for source in sources if workers == 1 or prepare.is_current(store, source))
    for table in (store.table(source.name) for source in finished):
        for line in mix.too_short(table, config.data.frames):
            log.warning("%s", line)
        counts = (len(table), table.frames.sum())
        log.info("%s: %d videos, %d frames", store.folder / table.source, *counts)
    for line in unreadable:
        log.error("Skipped %s", line)
    return 2 if unreadable else 0


def train(config: ConfigDict, workdir: Path, **cluster: Any) -> int:
    """Trains the model that `config` names. `cluster` holds the arguments of `hosts.joined`."""
    model = model_of(config)
    hooks = dict(fit=model.before_training, then=model.after_training)
    functions = {name: pkgutil.resolve_name(x) for name, x in hooks.items() if x}
    with hosts.joined(**cluster):
        hosts.check_accelerator()
        finished = runs.train(config, workdir, **functions)
    if finished:
        log.info("The model is in %s", workdir)
    return 0


def probe(config: ConfigDict | None, workdir: Sequence[Path], extract: bool, **own: Any) -> int:
    """Scores each run in `workdir` on the tests that the config names.

    Without a config, it fits a probe to a user's labels, with the options in `own`.
    """
    if config is None:
        return pkgutil.resolve_name("sdm_jax.evaluation.labels.scoring:run")(**own)
    if not (evaluation := model_of(config).probe):
        raise UserError(f"`sdm probe`: the model {model_name(config)} has no evaluation.")
    return pkgutil.resolve_name(evaluation)(config, workdir, extract)
