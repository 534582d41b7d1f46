"""The paper's architecture at a small size, trained on natural scenes with the paper's loss alone.

    make small

The package holds the result as `small`. It has no matching, warping or pair mixing, and reads real
footage only roughly: see docs/results.md.
"""

from ml_collections import ConfigDict

from sdm_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("quick")
    config.update(steps=10_000, eval_every=1_000)
    config.model.extractor_depth = 3  # Each block starts with windows of its own.
    config.features.update(blocks=(4,), projection=64, fps=3.0)
    config.data.update(root="data/small", mix="world")
    config.data.world.update(clips=8_000, validation_clips=512, frames=3)
    config.readouts.update(clips=8_000, test_clips=512)
    return config
