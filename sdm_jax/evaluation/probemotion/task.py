"""Defines a probe task: clips of stored videos, their targets, and how they are split."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sdm_jax.data.sources.source import Source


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
