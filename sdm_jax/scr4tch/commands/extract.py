"""`sdm extract` and `sdm render` for Scr4tch, whose scenes go straight into a store of frames."""

from ml_collections import ConfigDict

from sdm_jax.commands.extract import summarise
from sdm_jax.data import prepare
from sdm_jax.scr4tch.sources import training_sources


def run(config: ConfigDict, worker: int, workers: int) -> int:
    sources = training_sources(config)
    unreadable = prepare.extract(config, sources, None, None, worker, workers)
    return summarise(config, sources, unreadable, workers)
