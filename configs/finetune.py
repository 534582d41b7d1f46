"""Fine-tunes a trained model on a folder of your own videos.

    sdm train --config finetune --config.data.videos=FOLDER --config.init_from=builtin

The model's shape and features come from `init_from`. If it has readouts, they are fitted again at
the end. With `--config.data.mix=videos:3,world:1` (or `synthetic:1`), a quarter of each batch is
labelled rendered clips, which keep the primary and residual tokens in their roles.
"""

from ml_collections import ConfigDict

from sdm_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("sdm")
    config.init_from = "models/quick"  # `make model` builds this.
    config.update(steps=300, batch_size=16, learning_rate=3e-4)
    config.update(log_every=10, eval_every=50, eval_clips=256, checkpoint_every=100)
    config.optimizer.update(warmup_steps=20)
    config.model.dtype = "float32"
    config.data.update(root="data/finetune", frames=3, mix="videos", stream=False, threads=2)
    config.data.synthetic.update(clips=1_024, validation_clips=128, frames=3)
    config.data.world.update(clips=1_024, validation_clips=128, frames=3)
    config.readouts.update(fit=False, clips=160, test_clips=96, steps=400)
    return config
