"""Trains the model of `quick.py` with twice the clips and a longer schedule.

    sdm train --config long && sdm probe --config long

docs/results.md gives its results.
"""

from ml_collections import ConfigDict

from sdm_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("quick")
    config.update(steps=16_000, log_every=100, eval_every=1_000)
    config.data.synthetic.clips = 12_800
    return config
