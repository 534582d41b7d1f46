"""The recipe of the Scr4tch model in the package, which corrects an estimate from optical flow.

    make scr4tch-builtin

It trains on natural scenes, from their frames alone. docs/scr4tch.md explains it.
"""

from ml_collections import ConfigDict

from sdm_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("scr4tch")
    config.update(steps=1_000, batch_size=2, learning_rate=3e-3)
    config.update(log_every=50, eval_every=500, eval_clips=16, checkpoint_every=200)
    config.speed.update(microbatch=0, remat=False)
    config.optimizer.update(warmup_steps=50)
    config.stages.update(first=0.0, spacing=(1, 1))
    config.model.update(patch_size=12, width=64, depth=4, heads=2, motion_tokens=8)
    config.model.update(deformation_depth=1, contexts=2, dtype="float32", matching=True)
    config.model.relative_time = False  # Its moves come from the matches.
    config.parts.nested_dropout = False
    config.parts.update(reprojection=False, distillation=False, consistency=False)
    config.loss.update(mask_teacher="matching", mask_weight=0.004, noise_backdrop=False)
    config.loss.motion_weight = 0.0
    config.rasteriser.update(tile=4, capacity=128)
    config.features.update(image_size=192, fps=6.0)
    config.data.update(root="data/scr4tch_builtin", frames=3, mix="world", threads=1)
    config.data.update(stream=False, skip_cuts=False)
    config.data.world.update(clips=2_400, validation_clips=16, frames=3)
    config.adapt.update(learning_rate=2e-4, batch_size=2)
    config.evaluation.update(clips=128)
    return config
