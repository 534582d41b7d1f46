"""A small Scr4tch without matching, on natural scenes, with real turns and a learned focal length.

It shows what the authors' feed-forward design learns in half an hour on a CPU, which is too little
for real footage. docs/scr4tch.md compares it with the built-in model.
"""

from ml_collections import ConfigDict

from sdm_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("scr4tch_quick")
    config.steps = 2_400
    config.model.turn_scale = 0.1
    config.parts.intrinsics = True
    config.stages.update(first=0.1, unrendered=0.93, spacing=(1, 1))
    config.features.image_size = 64
    config.data.update(root="data/scr4tch_world", mix="world")
    config.data.world.update(clips=3_000, validation_clips=64, frames=5)
    config.evaluation.update(clips=128, probe_steps=50)
    return config
