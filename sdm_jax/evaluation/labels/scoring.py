"""Fits a probe to a table of labels, scores it beside the baselines, and writes both to a folder.

Axes: M videos, D descriptor width.
"""

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import binomtest
from tqdm import tqdm

from sdm_jax.errors import UserError, printable
from sdm_jax.evaluation.labels import fitting, probe
from sdm_jax.evaluation.labels.descriptors import (
    BASELINES,
    TOKENS,
    by_backbone,
    by_looks,
    by_tokens,
    described,
)
from sdm_jax.evaluation.labels.table import Table, read_table
from sdm_jax.evaluation.probemotion.scoring import resample
from sdm_jax.files import named_errors, write_atomically
from sdm_jax.reporting.terminal import columns, stage
from sdm_jax.sdm.loading import load, location
from sdm_jax.training.workdir import writing
from sdm_jax.video.looks import Looks

FORMAT_VERSION = 1  # of the scores
CACHE, VIDEOS, SCORES = "descriptors.sqlite", "split.csv", "scores.json"
CONSTANT = "constant"  # This baseline always answers the most common class, or the mean.
FEW = 30  # With fewer unrelated test videos than this, a bootstrap interval tends to be too narrow.

log = logging.getLogger(__name__)


def run(
    labels: Path, out: Path, model: str | None, source_fps: float | None, **reading: Any
) -> int:
    """Fits and scores a probe, prints the scores, and returns 2 if a video was unreadable, or 0.

    Args:
        labels: The CSV of videos and their labels.
        out: The folder to write.
        model: The model, as `sdm_jax.load` takes it.
        source_fps: The rate of image folders, and of files that state none.
        **reading: The other arguments of `read_table`.
    """
    table = read_table(labels, **reading)
    _check_out(out, labels)
    kind = f"{len(table.classes)} classes" if table.classes else "numbers"
    said = "%d videos have labels in %r, which are read as %s. --kind sets that."
    log.info(said, len(table.rows), table.column, kind)
    fitting.check_enough(np.arange(len(table.rows)), _labels(table), table.classes)
    with stage("Loading the model"):
        encoder = load(model)
    with writing(out, "--out", ".lock"):
        paths = [row.video for row in table.rows]
        ours = dict(described(out / CACHE, by_tokens, encoder, paths, source_fps))
        frozen = dict(described(out / CACHE, by_backbone, encoder, list(ours), source_fps))
        seen = dict(described(out / CACHE, by_looks, encoder, list(frozen), source_fps))
        table = table._replace(rows=[row for row in table.rows if row.video in seen])
        truth = _labels(table)
        fitting.check_enough(np.arange(len(truth)), truth, table.classes)
        values = [ours[row.video] | frozen[row.video] for row in table.rows]
        x = {name: np.stack([found[name] for found in values]) for name in TOKENS + BASELINES}

        with stage("Looking for copies"):
            looks = [Looks(**seen[row.video]) for row in table.rows]
            groups = fitting.related(looks, [row.group for row in table.rows])
        if (count := groups.max() + 1) < len(groups):
            log.info("Copies and groups stay together, which leaves %d units to split.", count)
        parts = fitting.assign_parts(groups, truth, table.classes)
        weights, report = fit_and_score(x, truth, groups, parts, table.classes)

        fitted = probe.Probe(
            location(model), encoder.digest, report["chosen"], table.classes, weights
        )
        about = dict(format=FORMAT_VERSION, model=encoder.digest, column=table.column)
        fitted.save(out)
        write_atomically(out / SCORES, json.dumps(about | report, indent=1).encode())
        rows = []
        for row, found, group, part in zip(table.rows, values, groups, parts, strict=True):
            label = table.classes[int(row.label)] if table.classes else row.label
            split = "test" if part == fitting.TEST else "fit"
            rows.append([row.video, label, split, group, *fitted.cells(found)])
        probe.write_predictions(
            out / VIDEOS, ["video", "label", "split", "group", *fitted.columns], rows
        )
    print(as_text(report))
    print(printable(f"Apply it with: sdm label VIDEOS --probe {out} --out predicted.csv"))
    return 2 if len(table.rows) < len(paths) else 0


def fit_and_score(
    descriptors: Mapping[str, np.ndarray],
    labels: np.ndarray,
    groups: np.ndarray,
    parts: np.ndarray,
    classes: list[str],
) -> tuple[np.ndarray, dict[str, Any]]:
    """Returns the weights of the token probe that validates best, and the scores of all probes.

    Args:
        descriptors: The values [M, D] of each of TOKENS and BASELINES.
        labels: The numbers, or the indices of the classes, [M].
        groups: The numbers [M] that related videos share.
        parts: Each video's fold, or TEST, [M].
        classes: The names of the classes, or none for numbers.
    """
    test = parts == fitting.TEST
    known = labels[~test]
    weights, errors, validation = {}, {}, {}
    for name in tqdm((*TOKENS, *BASELINES), "Fitting", unit="descriptor", mininterval=1):
        x = descriptors[name]
        fitted = fitting.cross_validate(x[~test], known, parts[~test], len(classes))
        weights[name], validation[name] = fitted.weights, fitted.validation
        errors[name] = fitting.errors(fitting.apply(fitted.weights, x[test]), labels[test])
    guess = np.bincount(known, minlength=len(classes)) if classes else known.mean(keepdims=True)
    constant = fitting.errors(np.tile(guess, (len(labels), 1)), labels)
    errors[CONSTANT], validation[CONSTANT] = constant[test], constant[~test].mean()

    report = summarise(errors, validation, groups[test], bool(classes))
    right = errors[report["chosen"]] == 0
    by_class = {
        name: dict(tested=int((labels[test] == i).sum()), right=int(right[labels[test] == i].sum()))
        for i, name in enumerate(classes)
    }
    counts = dict(fitted_on=len(known), tested_on=int(test.sum()), classes=by_class)
    return weights[report["chosen"]], report | counts


def _labels(table: Table) -> np.ndarray:
    return np.array([row.label for row in table.rows], int if table.classes else float)


def _check_out(out: Path, labels: Path) -> None:
    """Refuses to replace the labels themselves, or any file that an earlier probe did not write."""
    for path in (out / name for name in (probe.FILE, SCORES, VIDEOS)):
        if os.path.exists(path) and (path.samefile(labels) or not (out / CACHE).exists()):  # noqa: PTH110
            raise UserError(f"{path}: would be replaced. Give another --out.")
    with named_errors(out, "--out"):
        probe.check_replaceable(out / VIDEOS)


def summarise(
    errors: Mapping[str, np.ndarray],
    validation: Mapping[str, float],
    groups: np.ndarray,
    has_classes: bool,
) -> dict[str, Any]:
    """Chooses a token descriptor and a baseline by validation error, and scores every descriptor.

    Args:
        errors: Each descriptor's test errors [M]: squared, or 1 for a wrong class.
        validation: Each descriptor's mean validation error.
        groups: The group [M] of each test video. The bootstrap draws whole groups.
        has_classes: Whether the metric is accuracy in percent, and not the root mean square error.
    """

    def metric(error: Any) -> Any:
        return 100 * (1 - error) if has_classes else np.sqrt(error)

    def with_interval(test: float, draws: np.ndarray) -> dict[str, float]:
        low, high = np.percentile(draws, [2.5, 97.5]).tolist()
        return dict(test=float(test), low=low, high=high)

    # One seed draws the same groups for every descriptor, so differences are paired.
    draws = {name: metric(resample(x, groups.tolist(), seed=0)) for name, x in errors.items()}
    tests = {name: metric(x.mean()) for name, x in errors.items()}
    chosen, rival = (min(x, key=validation.__getitem__) for x in (TOKENS, (CONSTANT, *BASELINES)))
    scores = {
        name: with_interval(tests[name], draws[name]) | dict(validation=metric(validation[name]))
        for name in errors
    }
    for name, x in errors.items() if has_classes else ():
        # A bootstrap of flawless answers has no spread, so Wilson's interval is the narrowest.
        low, high = binomtest(int((x == 0).sum()), len(x)).proportion_ci(method="wilson")
        score = scores[name]
        score.update(low=min(score["low"], 100 * low), high=max(score["high"], 100 * high))
    return dict(
        test_groups=len(set(groups)),
        metric="accuracy" if has_classes else "rmse",
        chosen=chosen,
        baseline=rival,
        difference=with_interval(tests[chosen] - tests[rival], draws[chosen] - draws[rival]),
        scores=scores,
    )


def as_text(report: Mapping[str, Any]) -> str:
    """Formats the content of a scores file for the terminal."""
    accuracy = report["metric"] == "accuracy"
    number = ("{:.1f}" if accuracy else "{:.4g}").format

    def interval(x: Mapping[str, float]) -> str:
        return f"{number(x['low'])} to {number(x['high'])}"

    roles = {report["chosen"]: "the probe", report["baseline"]: "the best baseline"}
    rows = [["", "test", "95% interval", "validation", ""]] + [
        [name, number(x["test"]), interval(x), number(x["validation"]), roles.get(name, "")]
        for name, x in report["scores"].items()
    ]
    metric = "accuracy in percent" if accuracy else "root mean square error; lower is better"
    gap = report["difference"]
    lines = [
        f"{report['fitted_on']} videos to fit and {report['tested_on']} to test ({metric})",
        columns(rows),
        "",
        f"The probe minus the best baseline: {number(gap['test'])} ({interval(gap)}). Both were "
        "chosen by validation.",
    ]
    if (count := report["test_groups"]) < FEW:
        lines.append(f"With only {count} unrelated test videos, the intervals may be too narrow.")
    if accuracy:
        counts = [[repr(x), f"{n['right']} of {n['tested']}"] for x, n in report["classes"].items()]
        lines += ["", columns([["class", "right in the test"], *counts])]
    return "\n".join(lines)
