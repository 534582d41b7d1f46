"""The smallest Scr4tch whose network alone learns cameras and time, on the simplest scenes.

    make scr4tch

docs/scr4tch.md gives its scores.
"""

from ml_collections import ConfigDict

from sdm_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("scr4tch_quick")
    config.update(steps=1_600, learning_rate=3e-3, eval_every=1_600)
    config.optimizer.warmup_steps = 50
    config.stages.update(first=0.0, unrendered=0.9, spacing=(1, 1))
    config.model.update(patch_size=4, width=32, depth=3, motion_tokens=2, flow_cues=False)
    config.augment.update(jitter=0.0, gray=0.0)
    config.loss.reprojection_scales = 2
    config.features.image_size = 16
    config.data.update(root="data/scr4tch_simple", frames=4, simple_scenes=True)
    config.data.synthetic.update(clips=3_000, validation_clips=64, frames=4)
    config.evaluation.update(clips=128, probe_steps=50)
    return config
