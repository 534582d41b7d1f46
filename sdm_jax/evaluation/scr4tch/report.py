"""Runs `sdm probe` for Scr4tch, and gives its scores as an HTML report, as JSON and as text."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from sdm_jax.data.sources import leakage
from sdm_jax.errors import printable
from sdm_jax.evaluation.scr4tch import lpips, real, rendered
from sdm_jax.evaluation.scr4tch.metrics import Comparison, Result
from sdm_jax.files import absolute, named_errors, write_atomically
from sdm_jax.reporting import page
from sdm_jax.reporting.page import REPORT
from sdm_jax.reporting.terminal import columns, stage
from sdm_jax.scr4tch import posed, trained
from sdm_jax.scr4tch.run import evaluation_videos, read_davis
from sdm_jax.scr4tch.trained import Trained
from sdm_jax.training.metrics import read_metrics

SCORES = "scores.json"
FORMAT_VERSION = 1
TEMPLATE = Path(__file__).with_name("templates") / "scr4tch.html"


def run(config: ConfigDict, workdir: Sequence[Path], extract: bool) -> int:
    """Evaluates each run, prints its scores, and writes them and a report into its folder.

    Args:
        config: The config that says what to test on. Each run's own config says what its model is.
        workdir: The work directories of the runs, or the folders of their exports.
        extract: Unused, since Scr4tch's tests extract nothing.

    Returns:
        The exit status, which is 0.
    """
    options = config.evaluation
    root = Path(options.posed).expanduser().resolve()
    with stage("Loading the runs"):
        sequences = posed.find(root) if options.posed else []
        masked = read_davis(config)
        labelled = real.read_footage(options.footage, options.footage_frames)
        if options.lpips:
            lpips.load()
        models = [(x, trained.load(x)) for x in workdir]

    for folder, model in models:
        with stage("Reading the test data"):
            leakage.check_not_trained_on(model.config, evaluation_videos(config))
            loaded = {
                str(x.relative_to(root.parent)): posed.read(x, *model.framing) for x in sequences
            }
        # These are generators, so that each test runs only when the loop below reaches it.
        tests = itertools.chain(
            rendered.evaluate(model, options),
            real.footage(model, labelled, options.lpips) if labelled else (),
            (real.davis(model, x, options.probe_steps) for x in [masked] if x),
            *(real.sequence(model, name, x, config) for name, x in loaded.items()),
        )
        metrics = [x for x in read_metrics(folder) if x["step"] <= model.step]
        results = []
        print(f"{folder} at step {model.step}")
        with stage(f"Testing {folder}"):
            for result in tests:  # The files are written each time, so a failure loses nothing.
                results.append(result)
                print(f"\n{as_text(result)}", flush=True)
                with named_errors(folder, "--workdir"):
                    _write(folder, model, metrics, results)
        print(f"\nThe report is {folder / REPORT}")
    return 0


def _write(folder: Path, model: Trained, metrics: page.Metrics, results: Sequence[Result]) -> None:
    """Writes a JSON file that has one row for each score, and the report as one HTML file.

    Args:
        folder: The run's folder.
        model: The model that was evaluated, whose config and step the page shows.
        metrics: The rows of the run's metrics.jsonl. Without any, the page has no loss curve.
        results: The tests' results. Consecutive ones on the same data share a section.
    """
    rows = [dict(data=x.data, test=x.test, **y._asdict()) for x in results for y in x.scores]
    content = dict(format=FORMAT_VERSION, step=model.step, scores=rows)
    write_atomically(folder / SCORES, json.dumps(content, indent=1).encode())
    about = absolute(folder).name, model.config, model.step, metrics
    sections = itertools.groupby(results, lambda result: result.data)
    formats: dict[str, Any] = dict(number=_format_number, baselines=_format_baselines)
    page.write(folder / REPORT, TEMPLATE, *about, results_by_data=sections, **formats)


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
