"""`sdm render`: writes synthetic clips with their true motion."""

import logging

from ml_collections import ConfigDict

from sdm_jax.commands import extract
from sdm_jax.training.run import open_run

log = logging.getLogger(__name__)


def run(config: ConfigDict, worker: int, workers: int) -> int:
    """Renders one worker's share. A model whose clips have no files fills its store instead."""
    if (count := open_run(config).render(worker, workers)) is None:
        return extract.run(config, worker, workers)
    log.info("Rendered %d new clips under %s", count, config.data.root)
    return 0
