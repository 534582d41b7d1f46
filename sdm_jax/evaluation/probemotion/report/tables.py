"""Picks and formats the numbers in the report's tables, which templates/tables.html lays out."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from sdm_jax.evaluation.probemotion.report import published
from sdm_jax.evaluation.probemotion.report.descriptors import strongest
from sdm_jax.sdm.probes.results import Score, TaskResult

METRICS = dict(mse="MSE, lower is better", accuracy="accuracy in %, higher is better")


class OverviewRow(NamedTuple):
    """The score of a task's own token, and those of the strongest baselines, if there are any."""

    task: str
    ours: Score
    untrained: Score | None
    frozen: Score | None


def overview_rows(tasks: Sequence[TaskResult]) -> list[OverviewRow]:
    """Returns a row for each task whose own token was scored at the standard clip length."""
    rows = []
    for task in tasks:
        standard = [score for score in task.scores if score.headline]
        ours = next((score for score in standard if score.descriptor == task.token), None)
        if ours is not None:
            untrained, frozen = strongest(standard, "untrained"), strongest(standard, "frozen")
            rows.append(OverviewRow(task.name, ours, untrained, frozen))
    return rows


def published_cells(model: str) -> list[str]:
    """Formats one model's published scores as the paper prints them."""
    pairs = zip(published.SCORES[model], published.TASKS.values(), strict=True)
    return [f"{value:.2f}" if metric == "mse" else f"{value:.1f}%" for value, metric in pairs]


def number(value: float, metric: str) -> str:
    """Formats an MSE with three decimals, and an accuracy with one."""
    return f"{value:.3f}" if metric == "mse" else f"{value:.1f}"


def interval(score: Score) -> str:
    """Formats a score's 95% interval."""
    return f"{number(score.low, score.metric)}\N{EN DASH}{number(score.high, score.metric)}"


def mean_and_std(mean: float, std: float, metric: str) -> str:
    return f"{number(mean, metric)} ± {number(std, metric)}"


def bar_scale(scores: Sequence[Score]) -> float:
    """Returns the end of an axis that holds every finite interval. It is at least 1."""
    return max([1.0, *(score.high for score in scores if math.isfinite(score.high))])


def bar_style(score: Score, scale: float) -> str:
    """Returns the CSS that places a score's interval on an axis from 0 to `scale`."""
    return f"margin-left:{score.low / scale:.1%};width:{(score.high - score.low) / scale:.1%}"
