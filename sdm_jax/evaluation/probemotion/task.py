"""Defines a probe task: clips of stored videos, their targets, and their splits and balance."""

import collections
import dataclasses
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from sdm_jax.data.sources.source import Source
from sdm_jax.errors import AbsentError

LONGEST = 7  # The longest context has this many frames.
PER_VIDEO = 3


class Example(NamedTuple):
    """A clip of any length that ends at frame `last` of a video, counted at `features.fps`.

    Its target is either the motion between its last two frames, float [K], or a class.
    """

    source: str
    video: str
    last: int
    target: np.ndarray | int
    film: str = ""  # Videos that were cut from one film share this name.

    @property
    def unit(self) -> tuple[str, str]:
        """Names the clips that resemble each other, and so are split and resampled together."""
        return self.source, self.film or self.video


class Problem(NamedTuple):
    """The balanced examples that one linear probe learns from. No video is in both splits."""

    name: str
    train: Sequence[Example]
    test: Sequence[Example]
    classes: int = 0  # A regression problem has 0 classes.


@dataclasses.dataclass(frozen=True)
class Task:
    """One task of the benchmark.

    Attributes:
        name: The task's name in the config and in the results.
        token: The token that the paper reports for it, "primary" or "residual".
        frames: The standard clip length. Longer ones run if every example has enough frames.
        sources: The sources that hold the examples' videos.
        problems: The problems, whose mean score is the task's score.
        components: The names of a regression target's components.
        batch_size: The batch size for fitting the probes.
        notes: Sentences on what was left out and why, and on where we depart from the paper.
        unit: The unit of the lengths in a regression target.
        balance_stored: Whether each split is still to be balanced by class, once the store has
            shown which videos are too short.
    """

    name: str
    token: str
    frames: int
    sources: Sequence[Source]
    problems: Sequence[Problem]
    components: Sequence[str] = ()
    batch_size: int = 64
    notes: Sequence[str] = ()
    unit: str = "that of those scenes"
    balance_stored: bool = False


def choose_ends(video: str, ends: Iterable[int]) -> list[int]:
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


def balance_classes(examples: Sequence[Example]) -> list[Example]:
    """Cuts every class that occurs down to the size of the smallest."""
    by_class = collections.defaultdict(list)
    for i, example in enumerate(examples):
        by_class[example.target].append(i)
    size = min(map(len, by_class.values()), default=0)
    rng = np.random.default_rng(0)
    kept: list[int] = []
    for members in by_class.values():
        kept.extend(rng.permutation(members)[:size])
    return [examples[i] for i in sorted(kept)]


def balance_motion(train: Sequence[Example], *tests: Sequence[Example]) -> list[list[Example]]:
    """Keeps each split's clips with large motion, and as many others, drawn at random.

    A motion is large if its size is above the 75th percentile of the training split. Sizes are
    measured after dividing each component by its standard deviation in that split.

    Returns:
        The balanced training split, followed by each balanced test split.
    """
    if not train:
        return [[], *map(list, tests)]
    std = np.array([example.target for example in train]).std(axis=0)
    std[std == 0] = 1

    def magnitudes(split: Sequence[Example]) -> np.ndarray:
        return np.array([np.linalg.norm(example.target / std) for example in split])

    threshold = np.percentile(magnitudes(train), 75)
    balanced = []
    for split in (train, *tests):
        large = magnitudes(split) > threshold
        small = np.random.default_rng(0).permutation(np.flatnonzero(~large))[: large.sum()]
        balanced.append([split[i] for i in sorted([*np.flatnonzero(large), *small])])
    return balanced
