"""Says which values a Scr4tch config may have."""

from collections.abc import Iterator, Mapping
from typing import Any

from sdm_jax.config.rules import MAX_SCENE_FRAMES, POSITIVE, SHARE, Rule, Schema, at_least, one_of

SCR4TCH = "scr4tch"

_RULES: dict[str, Rule] = {
    "speed.microbatch": at_least(0),
    "optimizer.skip_norm": at_least(0),
    "stages.first": SHARE,
    "stages.unrendered": SHARE,
    "stages.spacing": (lambda x: len(x) == 2 and min(x) >= 1, "two gaps in frames, as in 1,12"),
    "model.patch_size": at_least(2),
    "model.depth": at_least(2),
    "model.motion_tokens": at_least(1),
    "model.deformation_depth": at_least(1),
    "model.contexts": at_least(2),
    "model.turn_scale": POSITIVE,
    "augment.jitter": SHARE,
    "augment.gray": SHARE,
    "augment.blur": SHARE,
    "loss.mask_teacher": one_of("latent", "reprojection", "matching"),
    "loss.mask_margin": at_least(0),
    "loss.mask_weight": at_least(0),
    "loss.mask_balance": POSITIVE,
    "loss.depth_weight": at_least(0),
    "loss.motion_weight": at_least(0),
    "loss.smoothness_weight": at_least(0),
    "loss.reprojection_scales": at_least(1),
    "rasteriser.tile": at_least(1),
    "rasteriser.capacity": at_least(1),
    "data.feed": one_of("frames"),
    "data.frames": (lambda x: 3 <= x <= MAX_SCENE_FRAMES, f"3 to {MAX_SCENE_FRAMES}"),
    "data.synthetic.frames": (lambda x: 3 <= x <= MAX_SCENE_FRAMES, f"3 to {MAX_SCENE_FRAMES}"),
    "data.world.clips": at_least(4),
    "data.world.validation_clips": at_least(0),
    "data.world.frames": (lambda x: 3 <= x <= MAX_SCENE_FRAMES, f"3 to {MAX_SCENE_FRAMES}"),
    "adapt.learning_rate": POSITIVE,
    "adapt.batch_size": at_least(1),
    "evaluation.clips": at_least(4),
    "evaluation.split": one_of("test", "validation"),
    "evaluation.footage_frames": at_least(2),
    "evaluation.probe_steps": at_least(1),
    "evaluation.adapt_steps": at_least(0),
}


def _conflicts(values: Mapping[str, Any]) -> Iterator[str]:
    """Yields a message for each combination of values that cannot work together."""
    size, patch = values["features.image_size"], values["model.patch_size"]
    matching = values["model.matching"]
    # Matching halves the frames, and needs enough pixels to find points in.
    multiple, least = (4 * patch, 64) if matching else (2 * patch, 16)
    if size % multiple or not least <= size <= 512:
        yield (
            f"config.features.image_size: {size} is not allowed. Give {least} to 512, and a "
            f"multiple of {multiple}, so that each quadrant holds whole patches."
        )
    if matching and values["model.flow_cues"]:
        yield "config.model.flow_cues: model.matching replaces it. Turn one of them off."
    if not matching and values["loss.mask_teacher"] == "matching":
        yield "config.loss.mask_teacher: matching needs config.model.matching=true."
    if matching and values["parts.consistency"]:
        yield "config.parts.consistency: model.matching needs two views. Give false."
    size //= 2 if matching else 1
    if size % 2 ** min(values["loss.reprojection_scales"], size):
        yield f"config.loss.reprojection_scales: {size} pixels cannot be halved so often. Lower it."
    if values["model.width"] % 4:
        yield "config.model.width: the position embedding needs a multiple of 4."
    if values["model.contexts"] >= values["data.frames"]:
        yield "config.model.contexts: leaves no frame as a target. Give fewer than data.frames."


# A run from before these keys has these values, and keeps them when it resumes.
_RELEASED = {
    "data.stream": False,
    "data.skip_cuts": False,
    "model.relative_time": False,
    "loss.motion_weight": 0.0,
}

SCHEMA = Schema(
    SCR4TCH,
    _RULES,
    _conflicts,
    types={"architecture": str, "parts.masks": bool},
    later_keys=(
        *_RELEASED,
        "wandb",
        "data.simple_scenes",
        "speed.microbatch",
        "data.world",
        "model.matching",
        "evaluation.split",
        "evaluation.footage",
        "evaluation.footage_frames",
        "evaluation.lpips",
    ),
    released_values=_RELEASED | {"speed.microbatch": 0},
    kept_keys=tuple(_RELEASED),
    record_fields=("border",),
)
