"""Scores probes on the test split, with bootstrap intervals. Axes: M test videos."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.stats import binomtest

from sdm_jax.evaluation.labels.descriptors import BASELINES, TOKENS
from sdm_jax.evaluation.probemotion.scoring import resample
from sdm_jax.reporting.terminal import columns

FORMAT_VERSION = 1
FILE = "scores.json"
CONSTANT = "constant"  # This baseline always answers the most common class, or the mean.
FEW = 30  # With fewer unrelated test videos than this, a bootstrap interval tends to be too narrow.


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
