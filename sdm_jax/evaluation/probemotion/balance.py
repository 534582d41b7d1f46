"""The paper's balancing of a problem's examples. Both keep the order that they are given."""

import collections
from collections.abc import Sequence

import numpy as np

from sdm_jax.evaluation.probemotion.task import Example


def balance_classes(examples: Sequence[Example]) -> list[Example]:
    """Cuts every class that occurs down to the size of the smallest."""
    by_class = collections.defaultdict(list)
    for i, example in enumerate(examples):
        by_class[example.target].append(i)
    rng, size = np.random.default_rng(0), min(map(len, by_class.values()), default=0)
    kept = [i for members in by_class.values() for i in rng.permutation(members)[:size]]
    return [examples[i] for i in sorted(kept)]


def balance_motion(train: Sequence[Example], *tests: Sequence[Example]) -> list[list[Example]]:
    """Of each split, all clips above the training split's 75th percentile, and as many below."""
    if not train:
        return [[], *map(list, tests)]
    deviation = np.array([example.target for example in train]).std(axis=0)
    deviation[deviation == 0] = 1

    def magnitudes(split: Sequence[Example]) -> np.ndarray:
        return np.array([np.linalg.norm(example.target / deviation) for example in split])

    threshold = np.percentile(magnitudes(train), 75)
    balanced = []
    for split in (train, *tests):
        large = magnitudes(split) > threshold
        small = np.random.default_rng(0).permutation(np.flatnonzero(~large))[: large.sum()]
        balanced.append([split[i] for i in sorted([*np.flatnonzero(large), *small])])
    return balanced
