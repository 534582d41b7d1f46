"""Works out, from the config alone, each source's fraction of a batch and the slots it fills."""

import math
from collections.abc import Sequence
from fractions import Fraction

from ml_collections import ConfigDict

from sdm_jax.config.rules import MAX_SCENE_FRAMES
from sdm_jax.errors import UserError
from sdm_jax.labels import Label

NAMES = ("synthetic", "kubric", "world", "ssv2", "dl3dv", "tfds", "videos", "features")
RENDERED = NAMES[:3]
STREAMED = ("synthetic", "world")  # These can be rendered while a run trains.
OWN = ("videos", "features")  # These join the mix once the key of the same name gives a folder.
MAX_PERIOD = 100_000


def shares(config: ConfigDict) -> dict[str, Fraction]:
    """Returns each source's fraction of a batch, from a mix such as "synthetic:1,videos:3"."""
    weights: dict[str, Fraction] = {}
    for entry in filter(str.strip, config.data.mix.split(",")):
        name, colon, weight = (part.strip() for part in entry.lower().partition(":"))
        if name not in NAMES or name in weights:
            cause = "is named twice" if name in weights else "is not a source"
            raise UserError(f"config.data.mix: {name!r} {cause}. Choose from {', '.join(NAMES)}.")
        weights[name] = _weight(name, weight) if colon else Fraction(1)
    if unnamed := [name for name in OWN if config.data.get(name) and name not in weights]:
        half = sum(weights.values(), Fraction()) or Fraction(1)
        weights |= dict.fromkeys(unnamed, half / len(unnamed))
    total = sum(weights.values())
    if not total:
        raise UserError("config.data.mix: is empty. Give sources and weights, as in synthetic:1.")
    return {name: weights[name] / total for name in NAMES if weights.get(name)}


def streamed_names(config: ConfigDict) -> list[str]:
    """Returns the sources that are rendered as needed, unless the feed turns out to be features."""
    streams = config.data.get("stream") and config.data.feed != "features"
    return [name for name in shares(config) if streams and name in STREAMED]


def check_clip_length(config: ConfigDict) -> None:
    """Refuses clips that are longer than the mix's rendered scenes, before any is rendered."""
    frames = config.data.frames
    for name in (x for x in shares(config) if x in RENDERED and x in config.data):
        options, cure = config.data[name], f"Lower it, or raise config.data.{name}.frames."
        length = math.inf if options.get("folder") else options.frames
        if name in streamed_names(config):
            length, cure = MAX_SCENE_FRAMES if name == "world" else math.inf, "Lower it."
        if length < frames:
            raise UserError(
                f"config.data.frames: {name} scenes have {length} frames, not {frames}. {cure}"
            )


def slot_pattern(shares: Sequence[Fraction], batch_size: int) -> list[int]:
    """Returns the shortest pattern of stream indices that, repeated, gives each its fraction.

    If a batch holds a whole number of patterns, each stream's slots are adjacent, so that the
    training step can skip work by slicing. Otherwise they are spread evenly, so that every batch
    comes close to the mix.

    Args:
        shares: The fraction of all slots that each stream fills.
        batch_size: The number of slots in a batch.
    """
    period = math.lcm(*(share.denominator for share in shares))
    if period > MAX_PERIOD:
        raise UserError(
            f"config.data.mix: these weights repeat only every {period:,} clips, past the limit "
            f"of {MAX_PERIOD:,}. Give rounder ones."
        )
    slots: list[tuple[float, int]] = []  # Each is a position from 0 to 1, and a stream's index.
    for i, share in enumerate(shares):
        count = int(share * period)
        slots += [((k + 0.5) / count, i) for k in range(count)]
    if batch_size % period:
        slots.sort()
    return [i for _, i in slots]


def planned_labels(config: ConfigDict) -> tuple[int, ...]:
    """Returns the pattern of labels that the slots repeat, if only rendered clips have labels."""
    labels, fractions = [], []
    for label in Label:
        for name, share in shares(config).items():
            weights = config.data.kinds if name in RENDERED else (0, 0, 1)
            if weights[label]:
                labels.append(int(label))
                fractions.append(share * weights[label] / sum(weights))
    return tuple(labels[i] for i in slot_pattern(fractions, config.batch_size))


def _weight(name: str, text: str) -> Fraction:
    try:
        if (weight := Fraction(text)) >= 0:
            return weight
    except (ValueError, ZeroDivisionError):
        pass
    raise UserError(f"config.data.mix: {name} has weight {text!r}. Give a number, 0 or more.")
