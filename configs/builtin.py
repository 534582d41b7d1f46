"""The model that comes with the package: matching and warping, trained on natural scenes alone.

    make builtin

Its extractors, predictors, scenes and readouts are our additions to the paper. Its loss is the
paper's L1 variant.
docs/builtin.md gives the method, and docs/evaluation.md what it reaches on real footage.
"""

from ml_collections import ConfigDict

from sdm_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("sdm")
    config.update(steps=3_000, batch_size=8, learning_rate=6e-3)
    config.update(log_every=50, eval_every=500, eval_clips=128, checkpoint_every=500)
    config.optimizer.update(name="muon", warmup_steps=50, hold=0.4)
    config.model.update(matching=True, warping=True, width=72, extractor_depth=3)
    config.model.dtype = "float32"
    config.initialisation.update(priors=False, head_gain=1.0)  # With warping, there is no head.
    config.loss.distance = "l1"  # With MSE, more object motion leaks into the primary token.
    config.features.update(backbone="facebook/dinov2-small", blocks=(3,), dtype="bfloat16")
    config.features.update(fps=3.0, brightness=7, projection=64 + 7**2)
    config.data.update(root="data/builtin", frames=3, mix="world", kinds=(3, 2, 3), threads=1)
    config.data.update(feed="features", stream=False)
    config.data.world.update(clips=6_400, validation_clips=512, frames=3)
    config.readouts.update(fit=True, clips=6_400, test_clips=512, simulated=50_000, steps=10_000)
    config.probe.update(tasks="world_camera,world_object", frames=())
    config.probe.world.clips = 1_024
    return config
