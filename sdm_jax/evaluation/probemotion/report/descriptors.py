"""How the report names descriptors, and which of them it puts first."""

import math
from collections.abc import Sequence
from typing import TypeVar

from sdm_jax.sdm.probes.results import HEADLINE_BASELINES, Score, Summary

Row = TypeVar("Row", Score, Summary)

TOKENS = dict(primary="p", residual="r", both="p and r")
GROUPS = ("ours", "untrained", "frozen", "scr4tch", "external")


def group(descriptor: str) -> str:
    """One of GROUPS."""
    if descriptor in TOKENS:
        return "ours"
    prefix = descriptor.partition("_")[0]
    return prefix if prefix in ("untrained", "scr4tch", "external") else "frozen"


def label(descriptor: str) -> str:
    rest = descriptor.partition("_")[2]
    match group(descriptor):
        case "ours":
            return f"SDM, {TOKENS[descriptor]}"
        case "untrained":
            return f"Untrained, {TOKENS[rest]}"
        case "scr4tch":
            return f"Scr4tch, {rest} tokens"
        case "external":
            return f"External, {rest}"
    words = descriptor.replace("_all_", ", all ").replace("cls_", "CLS ")
    words = words.replace("mean_", "Mean-patch ")
    return words.replace("concat", "concatenation").replace("diff", "difference")


def strongest(rows: Sequence[Row], of_group: str) -> Row | None:
    """The group's best by its test score, which is the comparison hardest on the model."""
    rivals = [x for x in rows if group(x.descriptor) == of_group and math.isfinite(x.validated)]
    return min(rivals, key=lambda x: x.validated * (1 if x.metric == "mse" else -1), default=None)


def shortlist(rows: Sequence[Row]) -> list[Row]:
    """One task's rows at its standard length, less the frozen baselines that add nothing."""
    rows = [x for x in rows if x.headline]
    best = strongest(rows, "frozen")
    return ordered(
        [
            x
            for x in rows
            if group(x.descriptor) != "frozen" or x.descriptor in HEADLINE_BASELINES or x is best
        ]
    )


def ordered(rows: Sequence[Row]) -> list[Row]:
    return sorted(rows, key=lambda x: (GROUPS.index(group(x.descriptor)), x.frames))
