"""What a probe task is: clips of stored videos, their targets, and a split."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sdm_jax.data.sources.source import Source


class Example(NamedTuple):
    """A clip of any length that ends at frame `last` of a video, counted at `features.fps`."""

    source: str
    video: str
    last: int
    target: np.ndarray | int  # float [K] for the last pair of frames, or a class


class Problem(NamedTuple):
    """What one linear probe learns, after balancing. No video is on both sides."""

    name: str
    train: Sequence[Example]
    test: Sequence[Example]
    classes: int = 0  # 0 for regression


@dataclasses.dataclass(frozen=True)
class Task:
    name: str
    token: str  # "primary" or "residual": the one that the paper reports
    frames: int  # the standard clip length; longer ones run if every example has the frames
    sources: Sequence[Source]
    problems: Sequence[Problem]  # The task's score is the mean of theirs.
    components: Sequence[str] = ()  # of a regression target
    batch_size: int = 64
    notes: Sequence[str] = ()  # what was left out and why, and where we depart from the paper
    unit: str = "that of those scenes"  # of a regression target's lengths
