"""Fits a linear probe to one descriptor by cross-validation, with ProbeMotion's optimiser.

Users label far fewer videos than a descriptor has numbers, so a probe reads only the leading
principal components. Nothing here sees the test split.

Axes: M videos, D descriptor width, P components, K classes or 1.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from sdm_jax.evaluation.probemotion.fit import Split, fit

COMPONENTS = (4, 8, 16, 64, 256)
BATCH, EPOCHS = 64, 100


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
