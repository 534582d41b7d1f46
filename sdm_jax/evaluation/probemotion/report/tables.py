"""The report's tables of scores."""

import math
from collections.abc import Sequence

from sdm_jax.evaluation.probemotion.report import published
from sdm_jax.evaluation.probemotion.report.descriptors import group, label, strongest
from sdm_jax.reporting.markup import Html, join, table, tag
from sdm_jax.sdm.probes.results import Sample, Score, Summary, TaskResult

METRICS = dict(mse="MSE, lower is better", accuracy="accuracy in %, higher is better")


def overview(tasks: Sequence[TaskResult]) -> Html:
    """Each task's own token against the strongest untrained and frozen baselines."""

    def cell(score: Score | None) -> str:
        if score is None:
            return "none"
        return join([_number(score.validated, score.metric), tag("small", _interval(score))])

    rows = []
    for task in tasks:
        standard = [x for x in task.scores if x.headline]
        if ours := next((x for x in standard if x.descriptor == task.token), None):
            about = tag("small", f"{label(task.token)}; {METRICS[ours.metric]}")
            name = join([tag("a", task.name.replace("_", " "), href=f"#{task.name}"), about])
            rivals = (cell(strongest(standard, x)) for x in ("untrained", "frozen"))
            rows.append([name, tag("b", cell(ours)), *rivals])
    return table(["Task", "SDM", "Best untrained", "Best frozen"], rows)


def scores(rows: Sequence[Score]) -> Html:
    """Scores of one task at one length, each with its interval drawn on a common scale."""
    scale = max([1.0, *(x.high for x in rows if math.isfinite(x.high))])
    return table(
        ["Descriptor", "Validated", "95% interval", "Best"],
        (
            [
                _name(x.descriptor),
                _number(x.validated, x.metric),
                join([_interval(x), _bar(x, scale)]),
                _number(x.best, x.metric),
            ]
            for x in rows
        ),
    )


def all_scores(rows: Sequence[Score]) -> Html:
    """Every figure of probes.json for one task, under the names used there."""
    return table(
        ["Descriptor", "Frames", "Validated", "95% interval", "Best", "On validation"],
        (
            [
                x.descriptor,
                str(x.frames),
                _number(x.validated, x.metric),
                _interval(x),
                _number(x.best, x.metric),
                _number(x.validation, x.metric),
            ]
            for x in rows
        ),
    )


def summaries(rows: Sequence[Summary]) -> Html:
    return table(
        ["Descriptor", "Validated", "Best"],
        (
            [
                join([_name(x.descriptor), "" if x.headline else f", {x.frames} frames"]),
                f"{_number(x.validated, x.metric)} ± {_number(x.validated_deviation, x.metric)}",
                f"{_number(x.best, x.metric)} ± {_number(x.best_deviation, x.metric)}",
            ]
            for x in rows
        ),
    )


def motion(sample: Sample, components: Sequence[str]) -> Html:
    rows = {"true": sample.truth, "predicted": sample.predicted}
    return table(["", *components], ([k, *(f"{x:.3f}" for x in row)] for k, row in rows.items()))


def paper() -> Html:
    forms = dict(mse="{:.2f}", accuracy="{:.1f}%")
    columns = [forms[metric] for metric in published.TASKS.values()]
    return table(
        ["As published", *published.TASKS],
        (
            [name, *(form.format(x) for form, x in zip(columns, row, strict=True))]
            for name, row in published.SCORES.items()
        ),
    )


def _name(descriptor: str) -> Html:
    return tag("span", label(descriptor), class_=group(descriptor), title=descriptor)


def _number(value: float, metric: str) -> str:
    return f"{value:.3f}" if metric == "mse" else f"{value:.1f}"


def _interval(score: Score) -> str:
    return f"{_number(score.low, score.metric)}\N{EN DASH}{_number(score.high, score.metric)}"


def _bar(score: Score, scale: float) -> Html:
    """The interval's place on a line from 0 to `scale`."""
    style = f"margin-left:{score.low / scale:.1%};width:{(score.high - score.low) / scale:.1%}"
    return tag("div", tag("div", class_=group(score.descriptor), style=style), class_="bar")
