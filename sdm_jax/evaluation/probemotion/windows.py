"""Which clips of a video a task uses."""

import zlib
from collections.abc import Iterable, Sequence

import numpy as np

from sdm_jax.errors import AbsentError
from sdm_jax.evaluation.probemotion.task import Problem

LONGEST = 7  # frames of context
PER_VIDEO = 3


def choose(video: str, ends: Iterable[int]) -> list[int]:
    """Three of these last frames at random, first from those that leave room for any context."""
    shuffled = np.random.default_rng(zlib.crc32(video.encode())).permutation(sorted(ends)).tolist()
    return sorted(sorted(shuffled, key=lambda last: last < LONGEST - 1)[:PER_VIDEO])


def require_clips(key: str, problem: Problem, notes: Sequence[str]) -> None:
    if not (problem.train and problem.test):
        counts = f"{len(problem.train)} training and {len(problem.test)} test clips"
        cause = f"config.data.{key}: gives {counts}. Add more of the dataset."
        raise AbsentError(" ".join([cause, *(f"{note.rstrip('.')}." for note in notes)]))
