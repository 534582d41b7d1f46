"""The results of probing one run, and their mean over several runs."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

HEADLINE_BASELINES = ("cls_concat", "mean_diff")


class Score(NamedTuple):
    """The score of one descriptor on one task, which is a row of probes.json.

    Attributes:
        task: The task's name.
        descriptor: The name of the descriptor that the probe read.
        frames: The length of the clips.
        headline: Whether `frames` is the task's standard clip length.
        metric: Either "mse", where lower is better and 1 is about chance, or "accuracy" in percent.
        best: The best test score of any learning rate and epoch, which is what the paper reports.
        validated: The test score of the learning rate and epoch that did best on validation.
        low: The lower end of the 95% bootstrap interval of `validated`.
        high: The upper end of that interval.
        validation: The validation score of that learning rate and epoch. Tune by this one.
    """

    task: str
    descriptor: str
    frames: int
    headline: bool
    metric: str
    best: float
    validated: float
    low: float
    high: float
    validation: float


class Summary(NamedTuple):
    """The mean of one score over several runs, with its sample standard deviation."""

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
    """A test clip, with its true and predicted targets."""

    name: str
    frames: np.ndarray  # uint8 [T, H, W, 3]
    truth: np.ndarray  # [K]; empty for a classification task
    predicted: np.ndarray


@dataclasses.dataclass(frozen=True)
class TaskResult:
    """The scores, predictions and example clips from probing one task."""

    name: str
    token: str
    components: Sequence[str]
    notes: Sequence[str]
    train_clips: int
    test_clips: int
    scores: Sequence[Score]
    # These are the test targets [M, K] and the validated probe's predictions from `token` at the
    # standard clip length, in the targets' own units. Both are None for a classification task.
    truth: np.ndarray | None
    predicted: np.ndarray | None
    samples: Sequence[Sample]
    probe: np.ndarray | None = None  # The weights [D + 1, K] behind `predicted` end in the bias.
    axes: str = "camera"  # The targets are in "camera" or "world" axes.
    unit: str = ""  # The targets' lengths are in this unit.


@dataclasses.dataclass(frozen=True)
class Results:
    """The results of every task that was probed on one run."""

    tasks: Sequence[TaskResult]
    skipped: dict[str, str]  # This maps each skipped task to the reason.

    @property
    def scores(self) -> list[Score]:
        return [score for task in self.tasks for score in task.scores]


def summarise(runs: Sequence[Results]) -> list[Summary]:
    """Summarises each score that all the runs have. Fewer than two runs give no summaries."""
    groups = collections.defaultdict(list)
    for run in runs:
        for score in run.scores:
            key = (score.task, score.descriptor, score.frames, score.headline, score.metric)
            groups[key].append((score.best, score.validated))
    summaries = []
    for key, values in groups.items():
        if len(values) == len(runs) > 1:
            best, validated = np.mean(values, axis=0).tolist()
            best_std, validated_std = np.std(values, axis=0, ddof=1).tolist()
            summaries.append(Summary(*key, len(runs), best, best_std, validated, validated_std))
    return summaries
