"""A small Scr4tch that learns both stages on two CPU cores, from ray-cast scenes.

    sdm train --config scr4tch_quick

docs/scr4tch.md says why it departs from the full-size recipe.
"""

from ml_collections import ConfigDict

from sdm_jax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("scr4tch")
    config.update(steps=5_000, batch_size=8, learning_rate=2e-3)
    config.update(log_every=100, eval_every=500, eval_clips=64, checkpoint_every=500)
    config.speed.update(microbatch=0, remat=False)
    config.optimizer.update(name="muon", warmup_steps=100, hold=0.5)
    config.stages.update(first=0.15, unrendered=0.85, spacing=(1, 2))
    config.model.update(patch_size=8, width=64, depth=4, heads=2, motion_tokens=8)
    config.model.update(deformation_depth=1, contexts=2, dtype="float32")
    config.model.update(flow_cues=True, turn_scale=0.005)
    config.parts.intrinsics = False
    config.augment.update(gray=0.2, blur=0.0, per_frame=False)
    config.loss.update(mask_teacher="reprojection", reprojection_scales=3, reprojection_fades=False)
    config.loss.update(mask_margin=0.0003, mask_balance=2.0, noise_backdrop=False)
    config.rasteriser.update(tile=4, capacity=96)
    config.features.image_size = 32
    config.data.update(root="data/scr4tch_quick", frames=3, mix="synthetic", threads=1)
    config.data.stream = False
    config.data.synthetic.update(clips=8_000, validation_clips=256, frames=5)
    config.adapt.update(learning_rate=5e-4, batch_size=4)
    return config
