"""The paper's model and optimiser at a size that learns on a CPU, from ray-cast scenes.

    make demo

It differs from `sdm.py` in its sizes, its rate and its features, which are DINOv2-S's and are
projected to fewer channels. docs/results.md gives its results.
"""

from ml_collections import ConfigDict

from sdm_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("sdm")
    config.update(steps=6_000, batch_size=16, learning_rate=2e-3)
    config.update(log_every=100, eval_every=500, eval_clips=256, checkpoint_every=1_000)
    config.model.update(width=64, heads=4, extractor_depth=2, dtype="float32")
    config.features.update(backbone="facebook/dinov2-small", blocks=(0, 2, 4, 6))
    config.features.update(image_size=112, projection=192, dtype="float32")
    config.data.update(root="data/quick", frames=3, mix="synthetic", threads=1)
    config.data.update(feed="features", stream=False)  # The backbone costs more than the step.
    config.data.synthetic.update(clips=6_400, validation_clips=256, frames=3)
    config.readouts.update(clips=512, test_clips=128)
    return config
