"""Renders the clips of an SDM config to files, with their true motion."""

import logging
from pathlib import Path

from ml_collections import ConfigDict

from sdm_jax.data.shares import check_clip_length, shares
from sdm_jax.data.sources import kubric, registry, world
from sdm_jax.errors import UserError
from sdm_jax.scenes.synthetic.recipe import PROBE_SPLITS, SPLITS

log = logging.getLogger(__name__)


def render(config: ConfigDict, worker: int, workers: int) -> int:
    """Renders the clips that fall to one of several workers, and returns how many it rendered.

    Sources that are not rendered are neither opened nor downloaded.
    """
    check_clip_length(config)
    mix, count = shares(config), 0
    if config.data.tfds.export:
        count += _export(config, workers)
    if "synthetic" in mix:
        count += registry.synthetic(config).render(worker, workers)
    if "world" in mix:
        count += sum(clips.render(worker, workers) for clips in world.from_config(config).splits)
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
    source = registry.synthetic(config)
    count = source.render()
    folder = export(source.splits, Path(config.data.tfds.export).expanduser())
    log.info("The TFDS dataset is in %s", folder)
    return count
