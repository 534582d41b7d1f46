"""Gives descriptors their names in the report, and decides which are shown first."""

import math
from collections.abc import Sequence
from typing import TypeVar

from sdm_jax.sdm.probes.results import HEADLINE_BASELINES, Score, Summary

Row = TypeVar("Row", Score, Summary)

TOKENS = dict(primary="p", residual="r", both="p and r")
GROUPS = ("ours", "untrained", "frozen", "scr4tch", "external")


def group(descriptor: str) -> str:
    """Returns which of GROUPS a descriptor belongs to."""
    if descriptor in TOKENS:
        return "ours"
    prefix = descriptor.partition("_")[0]
    return prefix if prefix in ("untrained", "scr4tch", "external") else "frozen"


def label(descriptor: str) -> str:
    """Returns a descriptor's name for readers, such as "SDM, p" for "primary"."""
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
    """Returns the group's row with the best finite test score, or None if it has none.

    Choosing a baseline by its test score makes the comparison as hard as possible for the model.
    """
    scored = [x for x in rows if group(x.descriptor) == of_group and math.isfinite(x.validated)]
    return min(scored, key=lambda x: x.validated * (1 if x.metric == "mse" else -1), default=None)


def shortlist(rows: Sequence[Row]) -> list[Row]:
    """Returns the rows of one task's main table, which are those at its standard clip length.

    Of the frozen baselines, only the headline ones and the strongest are kept.
    """
    rows = [x for x in rows if x.headline]
    best = strongest(rows, "frozen")
    kept = [
        row
        for row in rows
        if group(row.descriptor) != "frozen" or row.descriptor in HEADLINE_BASELINES or row is best
    ]
    return ordered(kept)


def ordered(rows: Sequence[Row]) -> list[Row]:
    """Sorts rows in the order of GROUPS, and within a group by clip length."""
    return sorted(rows, key=lambda x: (GROUPS.index(group(x.descriptor)), x.frames))
