"""Scores a descriptor on a task, with a validation split, linear probes and a bootstrap."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import xxhash

from sdm_jax.errors import UserError
from sdm_jax.evaluation.probemotion.descriptors import ClipKey, clip_of
from sdm_jax.evaluation.probemotion.fit import Fit, Split, fit
from sdm_jax.evaluation.probemotion.task import Example, Problem, Task
from sdm_jax.sdm.probe_results import Score

VALIDATION_FRACTION = 0.2
RESAMPLES = 1_000


def split_validation(problem: Problem) -> tuple[list[Example], list[Example]]:
    """Divides a problem's training examples into a training and a validation split.

    Each video or film goes wholly into one split.
    """
    videos = sorted({example.unit for example in problem.train})
    if len(videos) < 2 or not problem.test:
        raise UserError(
            f"{problem.name}: has {len(videos)} training videos and {len(problem.test)} test "
            "clips, and a probe needs at least 2 and 1. Add more of the dataset."
        )
    count = max(round(VALIDATION_FRACTION * len(videos)), 1)
    held_out = {videos[i] for i in np.random.default_rng(0).permutation(len(videos))[:count]}
    train = [example for example in problem.train if example.unit not in held_out]
    return train, [example for example in problem.train if example.unit in held_out]


def resample(errors: np.ndarray, videos: Sequence[str], seed: int) -> np.ndarray:
    """Returns bootstrap means [RESAMPLES] of the errors [M], drawing whole videos at a time."""
    _, video = np.unique(videos, return_inverse=True)
    sums, counts = np.bincount(video, errors), np.bincount(video)
    rng = np.random.default_rng(seed)
    draws = (rng.integers(len(sums), size=(50, len(sums))) for _ in range(RESAMPLES // 50))
    return np.concatenate([sums[x].sum(axis=1) / counts[x].sum(axis=1) for x in draws])


class Scorer:
    """Scores descriptors on one task. Their rows [M, D] must follow the order of `self.clips`."""

    def __init__(self, task: Task, epochs: int) -> None:
        self._task, self._epochs = task, epochs
        self._splits = [(*split_validation(problem), problem.test) for problem in task.problems]
        clips: set[ClipKey] = set()
        for train, validation, test in self._splits:
            clips.update(map(clip_of, [*train, *validation, *test]))
        self.clips: Sequence[ClipKey] = tuple(sorted(clips))
        self._fitted: dict[str, list[Fit]] = {}

    def fits(self, descriptors: np.ndarray) -> list[Fit]:
        """Returns one fit for each problem. Descriptors seen before are not fitted again."""
        key = xxhash.xxh3_128_hexdigest(np.ascontiguousarray(descriptors).data)
        if key not in self._fitted:
            self._fitted[key] = []
            for problem, splits in zip(self._task.problems, self._splits, strict=True):
                train, validation, test = (self._gather(descriptors, split) for split in splits)
                settings = (problem.classes, self._task.batch_size, self._epochs)
                self._fitted[key].append(fit(train, validation, test, *settings))
        return self._fitted[key]

    def score(self, name: str, frames: int, descriptors: np.ndarray) -> Score:
        """Scores the descriptor `name` of clips of `frames` frames, as the mean over problems."""
        task, fits = self._task, self.fits(descriptors)
        means = []
        for seed, (fitted, problem) in enumerate(zip(fits, task.problems, strict=True)):
            videos = ["/".join(example.unit) for example in problem.test]
            means.append(resample(fitted.errors, videos, seed))
        interval = np.percentile(np.mean(means, axis=0), [2.5, 97.5])
        best, validated, validation = np.mean(
            [(fitted.best, fitted.errors.mean(), fitted.validation) for fitted in fits], axis=0
        )
        metric, values = "mse", np.array([best, validated, *interval, validation])
        if task.problems[0].classes:
            # Turning errors into accuracies swaps the ends of the interval.
            metric, values = "accuracy", 100 * (1 - values[[0, 1, 3, 2, 4]])
        return Score(task.name, name, frames, frames == task.frames, metric, *values.tolist())

    @functools.cached_property
    def _rows(self) -> Mapping[ClipKey, int]:
        return {clip: row for row, clip in enumerate(self.clips)}

    def _gather(self, descriptors: np.ndarray, examples: Sequence[Example]) -> Split:
        rows = [self._rows[clip_of(example)] for example in examples]
        return Split(descriptors[rows], np.array([example.target for example in examples]))
