"""Checks an installation, with a tiny random backbone, in float32 and without the network.

    python -m sdm_jax.main --config configs/smoke.py

It learns nothing useful.
"""

from ml_collections import ConfigDict

from sdm_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("sdm")
    config.update(steps=12, batch_size=8, learning_rate=3e-3, fast_compile=True)
    config.update(log_every=2, eval_every=6, eval_clips=8, checkpoint_every=6)
    config.optimizer.warmup_steps = 2
    config.model.update(width=32, heads=2, extractor_depth=1, predictor_depth=1, dtype="float32")
    config.initialisation.update(priors=False, head_gain=1.0)
    config.features.update(backbone="random", image_size=32, dtype="float32")
    config.data.update(root="data/smoke", frames=3, mix="synthetic", threads=2)
    config.data.update(feed="features", stream=False)
    config.data.synthetic.update(clips=32, validation_clips=8, frames=4)
    config.probe.update(frames=(2, 3, 4), epochs=10)
    config.probe.synthetic.update(clips=32, test_clips=16, frames=4)
    config.readouts.update(fit=False, clips=160, test_clips=96, steps=400)
    return config
