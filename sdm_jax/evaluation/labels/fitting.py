"""Splits labelled videos, and fits a linear probe by cross-validation with ProbeMotion's optimiser.

Related videos always stay together. Users label far fewer videos than a descriptor has numbers, so
a probe reads only the leading principal components. No fit sees the test split.

Axes: M videos, D descriptor width, P components, K classes or 1.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.special import log_softmax

from sdm_jax.errors import UserError
from sdm_jax.evaluation.probemotion.scoring import Split, fit
from sdm_jax.video.looks import Looks, shared_footage

FOLDS = 4  # The test split is one more part of the same size, so it is a fifth of the videos.
TEST = FOLDS  # This is the test split's number among the parts.
FEWEST, FEWEST_IN_CLASS = 10, 3

COMPONENTS = (4, 8, 16, 64, 256)
BATCH, EPOCHS = 64, 100


def related(looks: Sequence[Looks], groups: Sequence[str]) -> np.ndarray:
    """Numbers the videos [M], so that those that share footage or a named group share a number.

    The numbers depend on the pictures alone, and not on the videos' names or order.

    Args:
        looks: Each video's thumbnails, from `looks.of_video`.
        groups: The name of each video's group, or "" if it has none.
    """
    order = sorted(range(len(looks)), key=lambda i: looks[i].frames.tobytes())
    pairs = shared_footage([looks[i] for i in order])
    first: dict[str, int] = {}
    pairs += [(first.setdefault(groups[x], i), i) for i, x in enumerate(order) if groups[x]]
    ends = np.array(pairs, int).reshape(-1, 2).T
    graph = coo_array((np.ones(len(pairs)), tuple(ends)), shape=(len(order),) * 2)
    return connected_components(graph, directed=False)[1][np.argsort(order)]


def assign_parts(groups: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Returns each video's part [M]: a fold from 0, or TEST. Each gets its share of every label.

    Args:
        groups: The numbers [M] from `related`.
        labels: The numbers, or the indices of the classes, [M].
        classes: The names of the classes, or none for numbers.
    """
    check_enough(groups, labels, classes)
    rng, parts = np.random.default_rng(0), FOLDS + 1
    members = [np.flatnonzero(groups == group) for group in rng.permutation(groups.max() + 1)]
    assigned = np.empty(len(groups), int)
    if not classes:  # Each run of five groups, in order of their labels, gives one to each part.
        members.sort(key=lambda rows: labels[rows].mean())
        turns = np.concatenate([rng.permutation(parts) for _ in members[::parts]])
        for rows, part in zip(members, turns, strict=False):
            assigned[rows] = part
        return assigned
    held = np.zeros((parts, len(classes)))  # This is the share of each class that each part holds.
    totals = left = np.bincount(labels)
    for rows in sorted(members, key=len, reverse=True):
        counts = np.bincount(labels[rows], minlength=len(classes))
        shares, left = counts / totals, left - counts
        last_chance = ((left == 0) & (held[TEST] == 0)).any()  # The test must lack no class.
        part = TEST if last_chance else np.lexsort([held.sum(axis=1), held @ shares])[0]
        assigned[rows] = part
        held[part] += shares
    if len(set(assigned)) < parts:
        raise UserError("The groups hold too few of each class to be split. Label more videos.")
    return assigned


def check_enough(groups: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> None:
    """Raises UserError unless there are enough unrelated videos to fit, choose and test a probe."""
    alike = "Copies and the videos of one group count as one."
    if (count := len(set(groups))) < FEWEST:
        raise UserError(f"A probe needs {FEWEST} labelled videos, and there are {count}. {alike}")
    if len(set(labels)) < 2:
        raise UserError("Every video has the same label. Add videos with other labels.")
    counts = {name: len(set(groups[labels == i])) for i, name in enumerate(classes)}
    if rare := [f"{name!r} has {n}" for name, n in counts.items() if n < FEWEST_IN_CLASS]:
        raise UserError(
            f"Each class needs {FEWEST_IN_CLASS} videos, but {', '.join(rare[:5])}. {alike} Check "
            "the spelling, label more videos, or give --kind numbers if the labels are amounts."
        )


class Fitted(NamedTuple):
    """A probe, with its mean validation error and the number of components that it reads."""

    weights: np.ndarray  # [D + 1, K], with the bias last
    validation: float
    components: int


def apply(weights: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Returns the logits or the numbers [..., K] that weights [D + 1, K] give for x [..., D]."""
    return x @ weights[:-1] + weights[-1]


def errors(outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns for outputs [M, K] the squared errors [M], or 1 for each wrong class."""
    if outputs.shape[1] > 1:
        return (outputs.argmax(axis=1) != labels).astype(float)
    return np.square(outputs[:, 0] - labels)


def cross_validate(x: np.ndarray, labels: np.ndarray, folds: np.ndarray, classes: int) -> Fitted:
    """Returns the mean of the folds' probes, at the number of components that validates best.

    Args:
        x: The descriptors [M, D].
        labels: The numbers, or the indices of the classes, [M].
        folds: The fold [M] in which each video validates. It trains in the others.
        classes: The number of classes, or 0 for numbers.
    """
    x = x.astype(float)
    centre = x.mean(axis=0)
    _, spread, axes = np.linalg.svd(x - centre, full_matrices=False)
    rank = max(int((spread > 1e-5 * spread[0]).sum()), 1)
    # Every fit is padded to the same shapes, so that one compilation serves all descriptors.
    width = max(n for n in COMPONENTS if n <= max(len(x) // 2, COMPONENTS[0]))
    sizes = np.bincount(folds)
    y = labels if classes else (labels - labels.mean())[:, None]

    candidates = []
    for count in sorted({min(n, rank, width) for n in COMPONENTS}):
        basis = np.pad(axes[:count].T, [(0, 0), (0, width - count)])  # [D, P]
        reduced = (x - centre) @ basis
        probes, held_out = [], np.empty((len(x), classes or 1))
        for fold in range(len(sizes)):
            train = np.resize(np.flatnonzero(folds != fold), len(x) - sizes.min())
            rows = np.resize(np.flatnonzero(folds == fold), sizes.max())
            validation = Split(reduced[rows], y[rows])
            split = Split(reduced[train], y[train])
            probe = fit(split, validation, validation, classes, BATCH, EPOCHS).probe
            if classes:  # The folds stop at different rates and epochs, and must weigh the same.
                probe = probe / (apply(probe, reduced[train]).std() or 1)
            else:
                probe[-1] += labels.mean()
            held_out[rows] = apply(probe, reduced[rows])
            probes.append(probe)
        mean = np.mean(probes, axis=0) * (_sharpness(held_out, labels) if classes else 1)
        weight = basis @ mean[:-1]
        weights = np.vstack([weight, mean[-1] - centre @ weight])
        candidates.append(Fitted(weights, float(errors(held_out, labels).mean()), count))
    return min(candidates, key=lambda candidate: candidate.validation)


def _sharpness(logits: np.ndarray, labels: np.ndarray) -> float:
    """Returns the factor that calibrates validation logits [M, K], as in temperature scaling.

    As in Platt's method the targets are smoothed, or flawless validation would give certainty.
    """
    count, classes = logits.shape
    targets = (count * np.eye(classes)[labels] + 1) / (count + classes)

    def loss(log_factor: float) -> float:
        return -(targets * log_softmax(np.exp(log_factor) * logits, axis=1)).sum()

    return float(np.exp(minimize_scalar(loss, bounds=(-5, 5), method="bounded").x))
