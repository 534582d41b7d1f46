"""Chooses the clips of a video that a task uses, and checks that a task has some."""

import zlib
from collections.abc import Iterable, Sequence

import numpy as np

from sdm_jax.errors import AbsentError
from sdm_jax.evaluation.probemotion.task import Problem

LONGEST = 7  # The longest context has this many frames.
PER_VIDEO = 3


def choose(video: str, ends: Iterable[int]) -> list[int]:
    """Picks up to PER_VIDEO of the possible last frames `ends`, at random but fixed by the name.

    It prefers those that leave room for the longest context.
    """
    shuffled = np.random.default_rng(zlib.crc32(video.encode())).permutation(sorted(ends)).tolist()
    by_preference = sorted(shuffled, key=lambda last: last < LONGEST - 1)
    return sorted(by_preference[:PER_VIDEO])


def require_clips(key: str, problem: Problem, notes: Sequence[str]) -> None:
    """Raises an AbsentError, which names `config.data.<key>` and the notes, if a split is empty."""
    if not (problem.train and problem.test):
        counts = f"{len(problem.train)} training and {len(problem.test)} test clips"
        cause = f"config.data.{key}: gives {counts}. Add more of the dataset."
        raise AbsentError(" ".join([cause, *(f"{note.rstrip('.')}." for note in notes)]))
