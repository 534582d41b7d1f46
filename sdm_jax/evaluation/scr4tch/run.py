"""Runs `sdm probe` for Scr4tch: scores cameras, views and masks, and writes the run's report."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from sdm_jax.data.sources import leakage
from sdm_jax.evaluation.scr4tch import lpips, real, rendered, report
from sdm_jax.files import absolute, as_path, named_errors, write_atomically
from sdm_jax.reporting.page import REPORT
from sdm_jax.reporting.terminal import stage
from sdm_jax.scr4tch import posed, sources, trained
from sdm_jax.training.metrics import read_metrics

SCORES = "scores.json"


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
        masked = sources.read_davis(config)
        labelled = (
            real.read_footage(as_path(options.footage), options.footage_frames)
            if options.footage
            else []
        )
        if options.lpips:
            lpips.load()
        models = [(x, trained.load(x)) for x in workdir]

    for folder, model in models:
        with stage("Reading the test data"):
            leakage.check_not_trained_on(model.config, sources.evaluation_videos(config))
            loaded = {
                str(x.relative_to(root.parent)): posed.read(x, *model.framing) for x in sequences
            }
        # These are generators, so that each test runs only when the loop below reaches it.
        tests = itertools.chain(
            rendered.evaluate(
                model, options.clips, options.probe_steps, options.split, options.lpips
            ),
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
                print(f"\n{report.as_text(result)}", flush=True)
                with named_errors(folder, "--workdir"):
                    write_atomically(folder / SCORES, report.as_json(model.step, results))
                    report.write(folder / REPORT, absolute(folder).name, model, metrics, results)
        print(f"\nThe report is {folder / REPORT}")
    return 0
