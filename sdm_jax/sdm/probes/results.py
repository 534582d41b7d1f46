"""What probing one run gives, and the mean over several."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

HEADLINE_BASELINES = ("cls_concat", "mean_diff")


class Score(NamedTuple):
    """A row of probes.json."""

    task: str
    descriptor: str
    frames: int
    headline: bool  # whether `frames` is the task's standard clip length
    metric: str  # "mse", where 1 is about chance and lower is better, or "accuracy", in percent
    best: float  # the paper's: the best test score of any rate and epoch
    validated: float  # the test score of the rate and epoch that did best on validation
    low: float  # the 95% bootstrap interval of `validated`
    high: float
    validation: float  # the score on validation of that choice: the one to tune by


class Summary(NamedTuple):
    """One score over several runs. Deviations are those of a sample."""

    task: str
    descriptor: str
    frames: int
    headline: bool
    metric: str
    runs: int
    best: float
    best_deviation: float
    validated: float
    validated_deviation: float


class Sample(NamedTuple):
    """A test clip."""

    name: str
    frames: np.ndarray  # uint8 [T, H, W, 3]
    truth: np.ndarray  # [K]; empty for a classification task
    predicted: np.ndarray


@dataclasses.dataclass(frozen=True)
class TaskResult:
    name: str
    token: str
    components: Sequence[str]
    notes: Sequence[str]
    train_clips: int
    test_clips: int
    scores: Sequence[Score]
    # Test targets and the validated probe's predictions from `token` at the standard length, in
    # the targets' own units, [M, K]. None for a classification task.
    truth: np.ndarray | None
    predicted: np.ndarray | None
    samples: Sequence[Sample]
    probe: np.ndarray | None = None  # the one that gave `predicted`: [D + 1, K], with the bias last
    axes: str = "camera"  # of the targets, or "world"
    unit: str = ""  # of their lengths


@dataclasses.dataclass(frozen=True)
class Results:
    tasks: Sequence[TaskResult]
    skipped: dict[str, str]  # why, by task

    @property
    def scores(self) -> list[Score]:
        return [score for task in self.tasks for score in task.scores]


def summarise(runs: Sequence[Results]) -> list[Summary]:
    """The scores that all of two or more runs have."""
    groups = collections.defaultdict(list)
    for score in (score for run in runs for score in run.scores):
        groups[score[:5]].append((score.best, score.validated))
    summaries = []
    for key, values in groups.items():
        if len(values) == len(runs) > 1:
            spread = np.stack([np.mean(values, axis=0), np.std(values, axis=0, ddof=1)], axis=1)
            summaries.append(Summary._make([*key, len(runs), *spread.ravel().tolist()]))
    return summaries
