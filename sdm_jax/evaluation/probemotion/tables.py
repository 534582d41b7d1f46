"""Names, orders and formats the scores, for the terminal and for templates/tables.html."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from sdm_jax.sdm.probe_results import HEADLINE_BASELINES, Results, Score, Summary, TaskResult

Row = TypeVar("Row", Score, Summary)

TOKENS = dict(primary="p", residual="r", both="p and r")
GROUPS = ("ours", "untrained", "frozen", "scr4tch", "external")

METRICS = dict(mse="MSE, lower is better", accuracy="accuracy in %, higher is better")

PAPER = "Self-Supervised Learning of Structured Dynamics from Videos"

# These are the paper's scores as printed there, and none was measured by this project. The tasks
# and their metrics are listed in the order of the columns.
PUBLISHED_TASKS = {
    "Kubric camera": "mse",
    "Kubric object": "mse",
    "DL3DV": "mse",
    "DAVIS": "mse",
    "YouTube-VOS": "mse",
    "CameraBench": "accuracy",
    "SSv2": "accuracy",
}
PUBLISHED = {
    "SDM": (0.16, 0.19, 0.59, 0.87, 0.71, 85.3, 23.1),
    "SDM, p": (0.16, 0.21, 0.59, 0.87, 0.71, 85.3, 23.1),
    "SDM, r": (0.28, 0.19, 0.62, 0.80, 0.79, 81.1, 12.0),
    "SDM, p and r": (0.16, 0.14, 0.56, 0.81, 0.71, 88.0, 22.1),
    "SDM, 2 frames": (0.26, 0.22, 0.59, 0.87, 0.70, 84.7, 16.7),
    "Mean-patch difference": (0.96, 0.93, 1.04, 0.78, 0.91, 67.0, 2.3),
    "CLS concatenation": (1.16, 0.78, 1.09, 0.90, 1.05, 68.6, 14.9),
    "DeltaTok": (0.29, 0.35, 0.65, 0.69, 0.75, 89.6, 13.5),
    "Best of the 1B supervised models": (0.03, 0.32, 0.52, 0.52, 0.75, 88.7, 19.8),
}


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
    pairs = zip(PUBLISHED[model], PUBLISHED_TASKS.values(), strict=True)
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


def format_results(results: Results) -> str:
    """Formats a table for each task, after a line for each task that was skipped.

    A table shows the model's tokens, the headline baselines and any other models. Of the remaining
    baselines, it shows only the one that did best.
    """
    lines = [f"Skipped {name}. {why}" for name, why in results.skipped.items()]
    for task in results.tasks:
        scores = {score.descriptor: score for score in task.scores if score.headline}
        shown = [*TOKENS, f"untrained_{task.token}", *HEADLINE_BASELINES]
        shown += [name for name in scores if name.startswith(("scr4tch_", "external_"))]
        pick = min if scores["primary"].metric == "mse" else max
        shown.append(pick(scores.keys() - set(shown), key=lambda x: (scores[x].validated, x)))
        lines += _heading(scores["primary"], "validated      95% interval    best")
        for name in shown:
            x = scores[name]
            interval = f"{x.low:.2f} to {x.high:.2f}"
            lines.append(f"  {x.descriptor:<34}{x.validated:9.2f}{interval:>18}{x.best:8.2f}")
        lines += [f"  Note: {note}" for note in task.notes]
    return "\n".join(lines)


def format_summary(summary: Sequence[Summary]) -> str:
    """Formats the mean and standard deviation over runs of the model's headline scores."""
    lines: list[str] = []
    for x in summary:
        if not x.headline or x.descriptor not in TOKENS:
            continue
        if x.descriptor == "primary":
            lines += _heading(x, f"validated            best   (mean ± deviation, {x.runs} runs)")
        validated = f"{x.validated:.2f} ± {x.validated_deviation:.2f}"
        best = f"{x.best:.2f} ± {x.best_deviation:.2f}"
        lines.append(f"  {x.descriptor:<27}{validated:>16}{best:>16}")
    return "\n".join(lines)


def _heading(score: Score | Summary, columns: str) -> Iterator[str]:
    metric = "MSE; about 1 is chance" if score.metric == "mse" else "accuracy in percent"
    yield from ["", f"{score.task}, {score.frames} frames ({metric})", f"{'':36}{columns}"]
