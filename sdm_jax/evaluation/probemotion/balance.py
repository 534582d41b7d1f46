"""Balances a problem's examples as the paper does, and keeps them in their given order."""

import collections
from collections.abc import Sequence

import numpy as np

from sdm_jax.evaluation.probemotion.task import Example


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
