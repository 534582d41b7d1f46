"""Formats the headline scores as plain text for the terminal."""

from collections.abc import Iterator, Sequence

from sdm_jax.sdm.probe_results import HEADLINE_BASELINES, Results, Score, Summary

OURS = ("primary", "residual", "both")


def format_results(results: Results) -> str:
    """Formats a table for each task, after a line for each task that was skipped.

    A table shows the model's tokens, the headline baselines and any other models. Of the remaining
    baselines, it shows only the one that did best.
    """
    lines = [f"Skipped {name}. {why}" for name, why in results.skipped.items()]
    for task in results.tasks:
        scores = {score.descriptor: score for score in task.scores if score.headline}
        shown = [*OURS, f"untrained_{task.token}", *HEADLINE_BASELINES]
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
        if not x.headline or x.descriptor not in OURS:
            continue
        if x.descriptor == OURS[0]:
            lines += _heading(x, f"validated            best   (mean ± deviation, {x.runs} runs)")
        validated = f"{x.validated:.2f} ± {x.validated_deviation:.2f}"
        best = f"{x.best:.2f} ± {x.best_deviation:.2f}"
        lines.append(f"  {x.descriptor:<27}{validated:>16}{best:>16}")
    return "\n".join(lines)


def _heading(score: Score | Summary, columns: str) -> Iterator[str]:
    metric = "MSE; about 1 is chance" if score.metric == "mse" else "accuracy in percent"
    yield from ["", f"{score.task}, {score.frames} frames ({metric})", f"{'':36}{columns}"]
