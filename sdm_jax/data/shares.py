"""Each source's share of a batch, and the slots that give it, from the config alone."""

import math
from collections.abc import Sequence
from fractions import Fraction

from ml_collections import ConfigDict

from sdm_jax.data.labels import Label
from sdm_jax.errors import UserError

NAMES = ("synthetic", "kubric", "world", "ssv2", "dl3dv", "tfds", "videos")
RENDERED = NAMES[:3]
MAX_PERIOD = 100_000


def shares(config: ConfigDict) -> dict[str, Fraction]:
    """Each source's share of a batch, from a mix such as "synthetic:1,videos:3"."""
    weights: dict[str, Fraction] = {}
    for entry in filter(str.strip, config.data.mix.split(",")):
        name, colon, weight = (part.strip() for part in entry.lower().partition(":"))
        if name not in NAMES or name in weights:
            cause = "is named twice" if name in weights else "is not a source"
            raise UserError(f"config.data.mix: {name!r} {cause}. Choose from {', '.join(NAMES)}.")
        weights[name] = _weight(name, weight) if colon else Fraction(1)
    if config.data.videos and "videos" not in weights:
        weights["videos"] = sum(weights.values(), Fraction()) or Fraction(1)
    if not (total := sum(weights.values())):
        raise UserError("config.data.mix: is empty. Give sources and weights, as in synthetic:1.")
    return {name: weights[name] / total for name in NAMES if weights.get(name)}


def slot_pattern(shares: Sequence[Fraction], batch_size: int) -> list[int]:
    """The shortest run of stream indices that, repeated over all slots, gives each its share.

    If batches hold whole runs, each stream's slots are adjacent, so that the step can skip work by
    slicing. Otherwise they are spread evenly, so that every batch comes close to the mix.
    """
    period = math.lcm(*(share.denominator for share in shares))
    if period > MAX_PERIOD:
        raise UserError(
            f"config.data.mix: these weights repeat only every {period:,} clips, past the limit "
            f"of {MAX_PERIOD:,}. Give rounder ones."
        )
    counts = [int(share * period) for share in shares]
    slots = [((k + 0.5) / count, i) for i, count in enumerate(counts) for k in range(count)]
    return [i for _, i in (sorted(slots) if batch_size % period else slots)]


def planned_labels(config: ConfigDict) -> tuple[int, ...]:
    """The labels that the slots repeat, if only rendered clips have any."""
    streams = [
        (int(label), share * weight / sum(weights))
        for label in Label
        for name, share in shares(config).items()
        for weights in [config.data.kinds if name in RENDERED else (0, 0, 1)]
        if (weight := weights[label])
    ]
    slots = slot_pattern([share for _, share in streams], config.batch_size)
    return tuple(streams[i][0] for i in slots)


def _weight(name: str, text: str) -> Fraction:
    try:
        if (weight := Fraction(text)) >= 0:
            return weight
    except (ValueError, ZeroDivisionError):
        pass
    raise UserError(f"config.data.mix: {name} has weight {text!r}. Give a number, 0 or more.")
