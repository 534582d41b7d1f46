"""The values that each model's config may have."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from sdm_jax.files import in_bucket

SCR4TCH = "scr4tch"
MAX_SCENE_FRAMES = 16  # of a rendered scene; a longer path could meet the ground, or leave it
MATCHING_WIDTHS = range(12, 133)  # up to degree 10: wider fits follow noise, and cost the cube

Rule = tuple[Callable[[Any], bool], str]


def _at_least(low: float) -> Rule:
    return lambda x: low <= x < math.inf, f"{low} or more"


def _one_of(*choices: str) -> Rule:
    return lambda x: x in choices, " or ".join(choices)


_POSITIVE: Rule = (lambda x: 0 < x < math.inf, "a number above 0")
_SHARE: Rule = (lambda x: 0 <= x <= 1, "a share from 0 to 1")
_SCENE_LENGTH: Rule = (lambda x: 2 <= x <= MAX_SCENE_FRAMES, f"2 to {MAX_SCENE_FRAMES}")
_COMMON: dict[str, Rule] = {
    "seed": (lambda x: 0 <= x < 2**32, "a number from 0 to 2^32 - 1"),
    "steps": _at_least(1),
    "batch_size": _at_least(1),
    "learning_rate": _POSITIVE,
    "log_every": _at_least(1),
    "eval_every": _at_least(1),
    "eval_clips": _at_least(2),
    "checkpoint_every": _at_least(1),
    "keep_checkpoints": _at_least(1),
    "profile_steps": (
        lambda x: not x or (len(x) == 2 and 1 <= x[0] <= x[1]),
        "a first and a last step, as in 20,22",
    ),
    "speed.accumulate": _at_least(1),
    "optimizer.name": _one_of("adamw", "muon"),
    "optimizer.warmup_steps": _at_least(0),
    "optimizer.hold": _SHARE,
    "optimizer.beta2": (lambda x: 0 <= x < 1, "a number from 0 to below 1"),
    "optimizer.weight_decay": _at_least(0),
    "optimizer.clip_norm": _POSITIVE,
    "model.width": _at_least(2),
    "model.heads": _at_least(1),
    "model.dtype": _one_of("bfloat16", "float32"),
    "features.image_size": _at_least(1),
    "features.fps": _POSITIVE,
    "data.root": (lambda x: x and not in_bucket(x), "a folder on a disk, or a mounted bucket"),
    "data.store": (bool, "a folder's name"),
    "data.source_fps": _at_least(0),
    "data.synthetic.clips": _at_least(4),
    "data.synthetic.validation_clips": _at_least(0),
    "data.threads": _at_least(1),
    "mesh.fsdp": _at_least(1),
}
_SDM: dict[str, Rule] = {
    "init_from": (lambda x: isinstance(x, str), "a folder or a Hugging Face name"),
    "speed.unroll": _at_least(1),
    "model.extractor_depth": _at_least(1),
    "model.predictor_depth": _at_least(1),
    "model.registers": _at_least(0),
    "loss.static_camera_weight": _at_least(0),
    "loss.distance": _one_of("mse", "l1"),
    "features.projection": _at_least(0),
    "features.brightness": _at_least(0),
    "features.dtype": _one_of("bfloat16", "float32"),
    "data.feed": _one_of("features", "frames"),
    "data.frames": _at_least(2),
    "data.kinds": (lambda x: len(x) == 3 and min(x) >= 0 < sum(x), "three weights, not all 0"),
    "data.synthetic.frames": _at_least(2),
    "data.world.clips": _at_least(4),
    "data.world.validation_clips": _at_least(0),
    "data.world.frames": _SCENE_LENGTH,
    "readouts.clips": _at_least(16),
    "readouts.test_clips": _at_least(8),
    "readouts.simulated": _at_least(0),
    "readouts.steps": _at_least(1),
    "probe.world.clips": (lambda x: x == 0 or x >= 8, "0, or 8 or more"),
    "probe.world.test_clips": _at_least(2),
    "data.kubric.clips": _at_least(4),
    "data.kubric.validation_clips": _at_least(0),
    "data.kubric.frames": _at_least(2),
    "data.kubric.samples": _at_least(1),
    "data.kubric.threads": _at_least(0),
    "data.tfds.fps": _at_least(0),
    "probe.frames": (lambda x: min(x, default=2) >= 2, "lengths of 2 or more"),
    "probe.epochs": _at_least(1),
    "probe.object_axes": _one_of("camera", "world"),
    "probe.dl3dv_units": _one_of("scene", "raw"),
    "probe.synthetic.clips": _at_least(8),
    "probe.synthetic.test_clips": _at_least(2),
    "probe.synthetic.frames": _at_least(2),
    "probe.kubric.clips": _at_least(0),
    "probe.kubric.test_clips": _at_least(0),
    "data.dl3dv_fps": _at_least(0),
}
_SCR4TCH: dict[str, Rule] = {
    "optimizer.skip_norm": _at_least(0),
    "stages.first": _SHARE,
    "stages.unrendered": _SHARE,
    "stages.spacing": (lambda x: len(x) == 2 and min(x) >= 1, "two gaps in frames, as in 1,12"),
    "model.patch_size": _at_least(2),
    "model.depth": _at_least(2),
    "model.motion_tokens": _at_least(1),
    "model.deformation_depth": _at_least(1),
    "model.contexts": _at_least(2),
    "model.turn_scale": _POSITIVE,
    "augment.jitter": _SHARE,
    "augment.gray": _SHARE,
    "augment.blur": _SHARE,
    "loss.mask_teacher": _one_of("latent", "reprojection"),
    "loss.mask_margin": _at_least(0),
    "loss.mask_weight": _at_least(0),
    "loss.mask_balance": _POSITIVE,
    "loss.depth_weight": _at_least(0),
    "loss.smoothness_weight": _at_least(0),
    "loss.reprojection_scales": _at_least(1),
    "rasteriser.tile": _at_least(1),
    "rasteriser.capacity": _at_least(1),
    "data.feed": _one_of("frames"),
    "data.frames": (lambda x: 3 <= x <= MAX_SCENE_FRAMES, f"3 to {MAX_SCENE_FRAMES}"),
    "data.synthetic.frames": (lambda x: 3 <= x <= MAX_SCENE_FRAMES, f"3 to {MAX_SCENE_FRAMES}"),
    "adapt.learning_rate": _POSITIVE,
    "adapt.batch_size": _at_least(1),
    "evaluation.clips": _at_least(4),
    "evaluation.probe_steps": _at_least(1),
    "evaluation.adapt_steps": _at_least(0),
}
# Every config has these too, with any value of the right type.
_TYPED: dict[str, dict[str, type | tuple[type, ...]]] = {
    "sdm": {"features.backbone": str, "features.blocks": (list, tuple, type(None))},
    SCR4TCH: {"architecture": str, "parts.masks": bool},
}
# The most that each key may be, far above any real run. Past these, a job would run out of memory
# or time before it could say why. docs/training.md lists them.
_LIMITS: dict[int, tuple[str, ...]] = {
    2**31 - 1: ("steps", "optimizer.warmup_steps", "readouts.steps"),
    10_000_000: (
        *(f"data.{x}.clips" for x in ("synthetic", "world", "kubric")),
        *(f"data.{x}.validation_clips" for x in ("synthetic", "world", "kubric")),
        *(f"probe.{x}.clips" for x in ("synthetic", "world", "kubric")),
        *(f"probe.{x}.test_clips" for x in ("synthetic", "world", "kubric")),
        *("readouts.clips", "readouts.test_clips", "readouts.simulated", "evaluation.clips"),
        *("evaluation.probe_steps", "evaluation.adapt_steps", "rasteriser.capacity"),
    ),
    100_000: ("probe.epochs", "data.kubric.samples"),
    65_536: ("batch_size", "adapt.batch_size", "features.projection"),
    16_384: ("model.width",),
    8_192: ("features.image_size",),
    4_096: (
        *("model.registers", "model.motion_tokens", "data.frames", "data.synthetic.frames"),
        *("data.kubric.frames", "probe.synthetic.frames", "data.threads", "data.kubric.threads"),
    ),
    1_000: ("features.fps",),
    512: ("rasteriser.tile", "features.brightness"),
    256: (
        *("model.extractor_depth", "model.predictor_depth", "model.depth"),
        "model.deformation_depth",
    ),
}
LIMITS = {key: limit for limit, keys in _LIMITS.items() for key in keys}


def malformed_keys(values: dict[str, Any], model: str) -> Iterator[str]:
    """The keys that every config of `model` has, and that are missing or of another type."""
    for key, (allowed, _) in _rules(model).items():
        try:
            allowed(values[key])
        except (KeyError, TypeError):
            yield key
    for key, kind in _TYPED[model].items():
        if key not in values or not isinstance(values[key], kind):
            yield key


def _rules(model: str) -> dict[str, Rule]:
    return _COMMON | (_SCR4TCH if model == SCR4TCH else _SDM)


def problems(values: dict[str, Any]) -> Iterator[str]:
    """From values by dotted key. Read no further than the first: the rest may rely on it."""
    name = values.get("architecture", "sdm")
    if name not in ("sdm", SCR4TCH):
        yield f"config.architecture: {name!r} is not allowed. Give {SCR4TCH}."
    rules = _rules(name)
    for key, (allowed, wanted) in rules.items():
        if key in values and not allowed(values[key]):
            yield f"config.{key}: {values[key]!r} is not allowed. Give {wanted}."
        if key in values and key in LIMITS and values[key] > LIMITS[key]:
            yield f"config.{key}: {values[key]:,} is past the limit of {LIMITS[key]:,}. Give less."
    if lacking := [key for key in rules if key not in values]:
        yield f'config.{lacking[0]}: is missing. Start your config from load_config("{name}").'
    width, heads = values["model.width"], values["model.heads"]
    if width % (2 * heads):
        yield (
            f"config.model.width: {width} does not split into {heads} heads of even size. "
            f"Give a multiple of {2 * heads}, or change model.heads."
        )
    if name == SCR4TCH:
        yield from _scr4tch_problems(values)
    else:
        yield from _sdm_problems(values)


def _sdm_problems(values: dict[str, Any]) -> Iterator[str]:
    cells, kept = values["features.brightness"], values["features.projection"]
    if 0 < kept <= cells**2:
        yield (
            f"config.features.projection: {kept} leaves no room beside the {cells**2} channels of "
            f"brightness, which count among them. Give {cells**2 + 64}, for example."
        )
    if values["model.matching"]:
        if cells < 2:
            yield (
                "config.model.matching: needs the frames' brightness. Give "
                "config.features.brightness half of the backbone's patch size: 7 for DINOv2."
            )
        if values["model.width"] not in MATCHING_WIDTHS:
            yield (
                f"config.model.width: with matching, give {MATCHING_WIDTHS[0]} to "
                f"{MATCHING_WIDTHS[-1]}, such as 72. A token then holds a field's coefficients."
            )
        for key in filter(values.get, ("model.joint", "model.pair_mixing")):
            yield f"config.{key}: is for the extractors that matching replaces. Turn it off."
    elif values["readouts.fit"]:
        yield "config.readouts.fit: needs config.model.matching. `sdm probe` fits linear ones."
    if values["data.feed"] == "frames" and kept:
        yield (
            "config.features.projection: needs the features feed. Set it to 0, or give "
            "--config.data.feed=features."
        )


def _scr4tch_problems(values: dict[str, Any]) -> Iterator[str]:
    size, patch = values["features.image_size"], values["model.patch_size"]
    if size % (2 * patch) or not 16 <= size <= 512:
        yield (
            f"config.features.image_size: {size} is not allowed. Give 16 to 512, and a multiple "
            f"of {2 * patch}, so that each quadrant holds whole patches."
        )
    if size % 2 ** min(values["loss.reprojection_scales"], size):
        yield f"config.loss.reprojection_scales: {size} pixels cannot be halved so often. Lower it."
    if values["model.width"] % 4:
        yield "config.model.width: the position embedding needs a multiple of 4."
    if values["model.contexts"] >= values["data.frames"]:
        yield "config.model.contexts: leaves no frame as a target. Give fewer than data.frames."
