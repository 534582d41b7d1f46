"""The values that any config may have, and the form in which a model adds its own rules."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from sdm_jax.files import in_bucket

MAX_SCENE_FRAMES = 16  # of a rendered scene; a longer path could meet the ground, or leave it

Rule = tuple[Callable[[Any], bool], str]  # a test of a value, and the words for what passes it


def at_least(low: float) -> Rule:
    """Returns a rule for a finite number that is `low` or more."""
    return lambda x: low <= x < math.inf, f"{low} or more"


def one_of(*choices: str) -> Rule:
    """Returns a rule for a value that is one of `choices`."""
    return lambda x: x in choices, " or ".join(choices)


POSITIVE: Rule = (lambda x: 0 < x < math.inf, "a number above 0")
SHARE: Rule = (lambda x: 0 <= x <= 1, "a share from 0 to 1")
_COMMON: dict[str, Rule] = {
    "seed": (lambda x: 0 <= x < 2**32, "a number from 0 to 2^32 - 1"),
    "steps": at_least(1),
    "batch_size": at_least(1),
    "learning_rate": POSITIVE,
    "log_every": at_least(1),
    "eval_every": at_least(1),
    "eval_clips": at_least(2),
    "checkpoint_every": at_least(1),
    "keep_checkpoints": at_least(1),
    "profile_steps": (
        lambda x: not x or (len(x) == 2 and 1 <= x[0] <= x[1]),
        "a first and a last step, as in 20,22",
    ),
    "speed.accumulate": at_least(1),
    "optimizer.name": one_of("adamw", "muon"),
    "optimizer.warmup_steps": at_least(0),
    "optimizer.hold": SHARE,
    "optimizer.beta2": (lambda x: 0 <= x < 1, "a number from 0 to below 1"),
    "optimizer.weight_decay": at_least(0),
    "optimizer.clip_norm": POSITIVE,
    "model.width": at_least(2),
    "model.heads": at_least(1),
    "model.dtype": one_of("bfloat16", "float32"),
    "features.image_size": (lambda x: not isinstance(x, tuple) and x >= 1, "one side, 1 or more"),
    "features.fps": POSITIVE,
    "data.root": (lambda x: x and not in_bucket(x), "a folder on a disk, or a mounted bucket"),
    "data.store": (bool, "a folder's name"),
    "data.source_fps": at_least(0),
    "data.synthetic.clips": at_least(4),
    "data.synthetic.validation_clips": at_least(0),
    "data.threads": at_least(1),
    "mesh.fsdp": at_least(1),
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
    65_536: ("batch_size", "adapt.batch_size", "speed.microbatch", "features.projection"),
    16_384: ("model.width",),
    8_192: ("features.image_size",),
    4_096: (
        *("model.registers", "model.motion_tokens", "data.frames", "data.synthetic.frames"),
        *("data.kubric.frames", "probe.synthetic.frames", "data.threads", "data.kubric.threads"),
        "evaluation.footage_frames",
    ),
    1_000: ("features.fps",),
    512: ("rasteriser.tile", "features.brightness"),
    256: (
        *("model.extractor_depth", "model.predictor_depth", "model.depth"),
        "model.deformation_depth",
    ),
}
LIMITS = {key: limit for limit, keys in _LIMITS.items() for key in keys}


@dataclasses.dataclass(frozen=True)
class Schema:
    """What one model asks of its configs and of its runs' records, beyond what all models do.

    Attributes:
        name: The model's name in `config.architecture`, and that of its full-size config.
        rules: The values that each key may have. Every config must have these keys.
        conflicts: Gives a message for each pair of values that do not go together.
        types: Further keys that every config has, with any value of these types.
        later_keys: Keys added since the first release. A config that lacks one gets its value from
            the full-size config, so that value must change nothing.
        record_fields: What a run's record must hold beside its config, by dotted key.
        released_values: The values that such a config gets instead, for later keys whose default
            does change something.
        kept_keys: The keys whose default has changed, or is settled when a run starts. A resumed
            run keeps its own values of these, unless the user chooses others.
    """

    name: str
    rules: Mapping[str, Rule]
    conflicts: Callable[[Mapping[str, Any]], Iterator[str]] = lambda values: iter(())
    types: Mapping[str, type | tuple[type, ...]] = dataclasses.field(default_factory=dict)
    later_keys: tuple[str, ...] = ()
    record_fields: tuple[str, ...] = ()
    released_values: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    kept_keys: tuple[str, ...] = ()

    def problems(self, values: Mapping[str, Any]) -> Iterator[str]:
        """Yields messages about a flattened config. Read only the first: the rest rely on it."""
        rules = {**_COMMON, **self.rules}
        for key, (allowed, wanted) in rules.items():
            if key in values and not allowed(values[key]):
                yield f"config.{key}: {values[key]!r} is not allowed. Give {wanted}."
            if key in values and (limit := LIMITS.get(key)):
                most = max(values[key]) if isinstance(values[key], tuple | list) else values[key]
                if most > limit:
                    yield f"config.{key}: {most:,} is past the limit of {limit:,}. Give less."
        for key in rules:
            if key not in values:
                base = f'load_config("{self.name}")'
                yield f"config.{key}: is missing. Start your config from {base}."
        width, heads = values["model.width"], values["model.heads"]
        if width % (2 * heads):
            yield (
                f"config.model.width: {width} does not split into {heads} heads of even size. "
                f"Give a multiple of {2 * heads}, or change model.heads."
            )
        yield from self.conflicts(values)

    def malformed_keys(self, values: Mapping[str, Any]) -> Iterator[str]:
        """Yields the keys of a saved, flattened config that are missing or of another type."""
        for key, (allowed, _) in {**_COMMON, **self.rules}.items():
            if key not in values and self._is_later(key):
                continue
            try:
                allowed(values[key])
            except (KeyError, TypeError):
                yield key
        for key, kind in self.types.items():
            if key not in values or not isinstance(values[key], kind):
                yield key

    def _is_later(self, key: str) -> bool:
        return any(key == later or key.startswith(f"{later}.") for later in self.later_keys)
