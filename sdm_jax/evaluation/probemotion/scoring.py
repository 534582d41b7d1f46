"""Scores a descriptor on a task, with a validation split, linear probes and a bootstrap.

The probes of all 16 learning rates are fitted together, in one jitted program.

Axes: M examples, D descriptor width, K outputs, R learning rates.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xxhash

from sdm_jax.errors import UserError
from sdm_jax.evaluation.probemotion.descriptors import ClipKey, clip_of
from sdm_jax.evaluation.probemotion.task import Example, Problem, Task
from sdm_jax.sdm.probe_results import Score

RATES = np.array([*np.outer(10.0 ** np.arange(-5, 0), [1, 2, 5]).flat, 0.3], np.float32)
REFERENCE_BATCH = 256  # The rates are for this batch size, and scale in proportion to it.
MOMENTUM = 0.9
CLIP_NORM = 5.0  # Gradients are clipped to this norm in regression only.

VALIDATION_FRACTION = 0.2
RESAMPLES = 1_000


class Split(NamedTuple):
    """The descriptors `x` and the targets `y` of one split."""

    x: jax.Array | np.ndarray  # [M, D]
    y: jax.Array | np.ndarray  # float [M, K], or int [M] for classes


class Fit(NamedTuple):
    """The outcome of fitting probes to one descriptor.

    An error is the mean squared error on standardised targets, or 1 for a wrong class.

    Attributes:
        best: The lowest mean test error of any learning rate and epoch.
        validation: The lowest mean validation error. The fields below describe its probe.
        errors: The error [M] of each test example.
        predicted: The test predictions [M, K], as targets in their own units or as logits.
        probe: The weights [D + 1, K] that give those from a raw descriptor, with the bias last.
    """

    best: float
    validation: float
    errors: np.ndarray
    predicted: np.ndarray
    probe: np.ndarray


def fit(
    train: Split, validation: Split, test: Split, classes: int, batch_size: int, epochs: int
) -> Fit:
    """Fits a probe at each learning rate, and picks the rate and epoch by validation error.

    Data is standardised by the training split, which lets one set of rates suit every descriptor.

    Args:
        train: The examples that the probes are fitted to.
        validation: The examples that pick the probe.
        test: The examples that it is scored on.
        classes: The number of classes, or 0 for regression.
        batch_size: The number of examples in each step of SGD.
        epochs: The number of passes over the training split.
    """
    x_mean, x_std = _moments(train.x)
    y_mean, y_std = (0, 1) if classes else _moments(train.y)

    def standardise(split: Split) -> Split:
        x = (split.x - x_mean) / x_std
        y = split.y if classes else (split.y - y_mean) / y_std
        # A column of ones makes the last weight a bias.
        return Split(np.c_[x, np.ones(len(x))].astype(np.float32), y)

    splits = map(standardise, (train, validation, test))
    with jax.default_matmul_precision("highest"):
        best, lowest, errors, chosen = jax.device_get(_fit(*splits, classes, batch_size, epochs))
    weight = chosen[:-1] / x_std[:, None] * y_std
    bias = chosen[-1] * y_std + y_mean - x_mean @ weight
    predicted = np.asarray(test.x) @ weight + bias
    return Fit(float(best), float(lowest), errors, predicted, np.vstack([weight, bias]))


def _moments(x: jax.Array | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each column's mean and standard deviation, which is 1 for a constant column."""
    mean, std = np.mean(x, axis=0, dtype=np.float64), np.std(x, axis=0, dtype=np.float64)
    # A column that varies only by rounding must not be blown up.
    return np.asarray(mean), np.where(std > 1e-6 * np.abs(mean), std, 1)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _fit(
    train: Split, validation: Split, test: Split, classes: int, batch_size: int, epochs: int
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Returns the best test error, the lowest validation error, and its probe's results.

    Those results are the test errors [M] and the weights [D, K], both for standardised data.
    """
    count, width = train.x.shape
    batch_size = min(batch_size, count)
    batches = count // batch_size
    decay = optax.cosine_decay_schedule(batch_size / REFERENCE_BATCH, epochs * batches)

    def predict(weights: jax.Array, x: jax.Array | np.ndarray) -> jax.Array:
        """Applies the probes [D, R, K] to descriptors [M, D] in one matmul, giving [M, R, K]."""
        return jnp.matmul(x, weights.reshape(width, -1)).reshape(len(x), *weights.shape[1:])

    def errors(weights: jax.Array, split: Split) -> jax.Array:
        """Returns the error of each example under each probe, [M, R]."""
        outputs, y = predict(weights, split.x), split.y[:, None]
        if classes:
            return (outputs.argmax(axis=-1) != y).astype(jnp.float32)
        return jnp.square(outputs - y).mean(axis=-1)

    def loss(weights: jax.Array, batch: Split) -> jax.Array:
        """Sums the probes' losses, so that each probe gets the gradient of its own loss."""
        if not classes:
            return errors(weights, batch).mean(axis=0).sum()
        truth = jax.nn.one_hot(batch.y, classes)[:, None]
        return -(truth * jax.nn.log_softmax(predict(weights, batch.x))).mean(axis=0).sum()

    def step(state: tuple, rows: jax.Array) -> tuple[tuple, None]:
        weights, velocity, done = state
        gradient = jax.grad(loss)(weights, Split(train.x[rows], train.y[rows]))
        if not classes:
            norm = jnp.sqrt(jnp.square(gradient).sum(axis=0).sum(axis=1, keepdims=True))
            gradient *= CLIP_NORM / jnp.maximum(norm, CLIP_NORM)
        velocity = MOMENTUM * velocity + gradient
        return (weights - decay(done) * RATES[:, None] * velocity, velocity, done + 1), None

    def epoch(carry: tuple, key: jax.Array) -> tuple[tuple, jax.Array]:
        state, lowest, chosen = carry
        order = jax.random.permutation(key, count)[: batches * batch_size]
        state, _ = jax.lax.scan(step, state, order.reshape(batches, batch_size))
        weights = state[0]
        scores = errors(weights, validation).mean(axis=0)
        chosen = jnp.where(scores.min() < lowest, weights[:, scores.argmin(), None], chosen)
        return (state, jnp.minimum(scores.min(), lowest), chosen), errors(weights, test).mean(0)

    zeros = jnp.zeros((width, len(RATES), classes or train.y.shape[1]))
    keys = jax.random.split(jax.random.key(0), epochs)
    state = (zeros, zeros, 0)
    (_, lowest, chosen), test_errors = jax.lax.scan(epoch, (state, jnp.inf, zeros[:, :1]), keys)
    return test_errors.min(), lowest, errors(chosen, test)[:, 0], chosen[:, 0]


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
        clips = {clip_of(x) for problem in task.problems for x in (*problem.train, *problem.test)}
        self.clips: Sequence[ClipKey] = tuple(sorted(clips))
        self._rows = {clip: row for row, clip in enumerate(self.clips)}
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

    def _gather(self, descriptors: np.ndarray, examples: Sequence[Example]) -> Split:
        rows = [self._rows[clip_of(example)] for example in examples]
        return Split(descriptors[rows], np.array([example.target for example in examples]))
