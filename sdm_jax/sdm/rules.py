"""The values that an SDM config may have."""

from collections.abc import Iterator, Mapping
from typing import Any

from sdm_jax.config.rules import MAX_SCENE_FRAMES, POSITIVE, Rule, Schema, at_least, one_of

OPTIONS = ("joint", "pair_mixing", "matching", "warping")  # of `config.model`, for other parts
# These widths hold polynomials up to degree 10. Wider fits follow noise, and their cost is cubic.
MATCHING_WIDTHS = range(12, 133)
# These keys were added after the first release.
LATER_KEYS = (
    "model.matching",
    "model.warping",
    "features.brightness",
    "data.world",
    "data.photos",
    "data.skip_cuts",
    "data.features",
    "data.features_videos",
    "data.features_fps",
    "probe.world",
    "readouts",
    "initialisation",
    "wandb",
    "data.stream",
    "data.skip_repeats",
    "eval_at_start",
    "model.variant",
)


def _is_image_size(size: Any) -> bool:
    sides = size if isinstance(size, tuple | list) else (size, size)
    return len(sides) == 2 and all(side >= 1 and isinstance(side, int) for side in sides)


_SCENE_LENGTH: Rule = (lambda x: 2 <= x <= MAX_SCENE_FRAMES, f"2 to {MAX_SCENE_FRAMES}")
_RULES: dict[str, Rule] = {
    "init_from": (lambda x: isinstance(x, str), "a folder or a Hugging Face name"),
    "speed.unroll": at_least(0),
    "model.extractor_depth": at_least(1),
    "model.predictor_depth": at_least(1),
    "model.registers": at_least(0),
    "initialisation.head_gain": POSITIVE,
    "loss.static_camera_weight": at_least(0),
    "loss.distance": one_of("mse", "l1"),
    "features.image_size": (_is_image_size, "1 or more, or a height and a width, as in 224,392"),
    "features.projection": at_least(0),
    "features.brightness": at_least(0),
    "features.dtype": one_of("auto", "bfloat16", "float32"),
    "data.feed": one_of("auto", "features", "frames"),
    "data.frames": at_least(2),
    "data.kinds": (lambda x: len(x) == 3 and min(x) >= 0 < sum(x), "three weights, not all 0"),
    "data.synthetic.frames": at_least(2),
    "data.world.clips": at_least(4),
    "data.world.validation_clips": at_least(0),
    "data.world.frames": _SCENE_LENGTH,
    "readouts.clips": at_least(16),
    "readouts.test_clips": at_least(8),
    "readouts.simulated": at_least(0),
    "readouts.steps": at_least(1),
    "probe.world.clips": (lambda x: x == 0 or x >= 8, "0, or 8 or more"),
    "probe.world.test_clips": at_least(2),
    "data.kubric.clips": at_least(4),
    "data.kubric.validation_clips": at_least(0),
    "data.kubric.frames": at_least(2),
    "data.kubric.samples": at_least(1),
    "data.kubric.threads": at_least(0),
    "data.tfds.fps": at_least(0),
    "probe.frames": (lambda x: min(x, default=2) >= 2, "lengths of 2 or more"),
    "probe.epochs": at_least(1),
    "probe.object_axes": one_of("camera", "world"),
    "probe.dl3dv_units": one_of("scene", "raw"),
    "probe.synthetic.clips": at_least(8),
    "probe.synthetic.test_clips": at_least(2),
    "probe.synthetic.frames": at_least(2),
    "probe.kubric.clips": at_least(0),
    "probe.kubric.test_clips": at_least(0),
    "data.dl3dv_fps": at_least(0),
    "data.features_fps": (lambda x: 0 <= x <= 1_000, "0 to 1,000"),
}


def _conflicts(values: Mapping[str, Any]) -> Iterator[str]:
    """Yields a message for each combination of values that cannot work together."""
    cells, kept = values["features.brightness"], values["features.projection"]
    if 0 < kept <= cells**2:
        yield (
            f"config.features.projection: {kept} leaves no room beside the {cells**2} channels of "
            f"brightness, which count among them. Give {cells**2 + 64}, for example."
        )
    for key in filter(values.get, (f"model.{x}" for x in OPTIONS if values["model.variant"])):
        yield f"config.{key}: cannot be combined with config.model.variant. Turn it off."
    if not isinstance(values["features.image_size"], int):
        for key in filter(values.get, ("model.matching", "model.warping")):
            yield f"config.{key}: needs square frames. Give config.features.image_size one side."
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
    if values["data.feed"] == "frames" and kept:
        yield (
            "config.features.projection: needs the features feed. Set it to 0, or give "
            "--config.data.feed=features."
        )
    if values["data.feed"] == "frames" and values["data.features"]:
        yield "config.data.features: needs the features feed. Give --config.data.feed=features."
    if 0 < (rate := values["data.features_fps"]) < values["features.fps"]:
        yield (
            f"config.data.features_fps: {rate:g} is below config.features.fps, so frames would "
            f"repeat. Give --config.features.fps={rate:g}."
        )


SCHEMA = Schema(
    "sdm",
    _RULES,
    _conflicts,
    types={"features.backbone": str, "features.blocks": (list, tuple, type(None))},
    later_keys=LATER_KEYS,
    record_fields=("features.backbone", "features.projection"),
    released_values={
        "initialisation": dict(head_gain=1.0, priors=False),
        "readouts": dict(fit=False, clips=160, test_clips=96, simulated=2_000, steps=400),
        "data.stream": False,
        "data.skip_cuts": False,
        "data.skip_repeats": False,
    },
    kept_keys=(
        *("data.feed", "data.stream", "data.skip_cuts", "data.skip_repeats"),
        *("features.dtype", "speed.unroll", "optimizer.beta2"),
    ),
)
