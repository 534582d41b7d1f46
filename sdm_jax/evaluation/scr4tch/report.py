"""Presents the results of evaluating Scr4tch: as an HTML report, as JSON and as plain text."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path

from sdm_jax.errors import printable
from sdm_jax.evaluation.scr4tch.metrics import Comparison, Result
from sdm_jax.reporting import page
from sdm_jax.reporting.terminal import columns
from sdm_jax.scr4tch.trained import Trained

FORMAT_VERSION = 1
TEMPLATE = Path(__file__).with_name("templates") / "scr4tch.html"


def write(
    path: Path, name: str, model: Trained, metrics: page.Metrics, results: Sequence[Result]
) -> None:
    """Writes the report of an evaluated run as one HTML file.

    Args:
        path: The file to write.
        name: The run's name.
        model: The model that was evaluated, whose config and step the page shows.
        metrics: The rows of the run's metrics.jsonl. Without any, the page has no loss curve.
        results: The tests' results. Consecutive ones on the same data share a section.
    """
    page.write(
        path,
        TEMPLATE,
        name,
        model.config,
        model.step,
        metrics,
        results_by_data=itertools.groupby(results, lambda result: result.data),
        number=_format_number,
        baselines=_format_baselines,
    )


def as_json(step: int, results: Sequence[Result]) -> bytes:
    """Returns a JSON file that has one row for each score."""
    rows = []
    for result in results:
        for score in result.scores:
            rows.append(dict(data=result.data, test=result.test, **score._asdict()))
    return json.dumps(dict(format=FORMAT_VERSION, step=step, scores=rows), indent=1).encode()


def as_text(result: Result) -> str:
    """Formats one test's scores and their baselines as a table for the terminal."""
    rows = [
        (f"  {score.metric}", _format_number(score.value), ", ".join(_format_baselines(score)))
        for score in result.scores
    ]
    return f"{printable(result.data)}: {result.test}\n{columns(rows)}"


def _format_baselines(score: Comparison) -> list[str]:
    return [f"{name} {_format_number(value)}" for name, value in score.baselines.items()]


def _format_number(value: float) -> str:
    return f"{value:.2f}" if abs(value) >= 10 else f"{value:.3f}"
