"""Linear probes at all 16 learning rates, fitted together in one jitted program.

Axes: M examples, D descriptor width, K outputs, R learning rates.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

RATES = np.array([*np.outer(10.0 ** np.arange(-5, 0), [1, 2, 5]).flat, 0.3], np.float32)
REFERENCE_BATCH = 256  # at which the rates hold as they stand
MOMENTUM = 0.9
CLIP_NORM = 5.0  # for regression


class Split(NamedTuple):
    x: jax.Array | np.ndarray  # [M, D]
    y: jax.Array | np.ndarray  # float [M, K], or int [M] for classes


class Fit(NamedTuple):
    """An error is a mean squared one on standardised targets, or 1 for a wrong class."""

    best: float  # the lowest mean test error of any rate and epoch
    validation: float  # the lowest mean validation error, which picks the probe for the rest
    errors: np.ndarray  # [M], on the test split
    predicted: np.ndarray  # [M, K]: targets in their own units, or logits
    probe: np.ndarray  # [D + 1, K]: gives those from a raw descriptor, with the bias last


def fit(
    train: Split, validation: Split, test: Split, classes: int, batch_size: int, epochs: int
) -> Fit:
    """Standardises by the training split, which lets one set of rates suit every descriptor."""
    x_mean, x_deviation = _moments(train.x)
    y_mean, y_deviation = (0, 1) if classes else _moments(train.y)

    def standard(split: Split) -> Split:
        x = (split.x - x_mean) / x_deviation
        y = split.y if classes else (split.y - y_mean) / y_deviation
        return Split(np.c_[x, np.ones(len(x))].astype(np.float32), y)  # with the bias's input

    splits = map(standard, (train, validation, test))
    with jax.default_matmul_precision("highest"):
        best, lowest, errors, chosen = jax.device_get(_fit(*splits, classes, batch_size, epochs))
    weight = chosen[:-1] / x_deviation[:, None] * y_deviation
    bias = chosen[-1] * y_deviation + y_mean - x_mean @ weight
    predicted = np.asarray(test.x) @ weight + bias
    return Fit(float(best), float(lowest), errors, predicted, np.vstack([weight, bias]))


def _moments(x: jax.Array | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean, deviation = np.mean(x, axis=0, dtype=np.float64), np.std(x, axis=0, dtype=np.float64)
    # A column that varies only by rounding must not be blown up.
    return np.asarray(mean), np.where(deviation > 1e-6 * np.abs(mean), deviation, 1)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _fit(
    train: Split, validation: Split, test: Split, classes: int, batch_size: int, epochs: int
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    count, width = train.x.shape
    batch_size = min(batch_size, count)
    batches = count // batch_size
    decay = optax.cosine_decay_schedule(batch_size / REFERENCE_BATCH, epochs * batches)

    def predict(weights: jax.Array, x: jax.Array | np.ndarray) -> jax.Array:
        """[D, R, K] and [M, D] to [M, R, K], as one matmul."""
        return jnp.matmul(x, weights.reshape(width, -1)).reshape(len(x), *weights.shape[1:])

    def errors(weights: jax.Array, split: Split) -> jax.Array:
        """[M, R]."""
        outputs, y = predict(weights, split.x), split.y[:, None]
        if classes:
            return (outputs.argmax(axis=-1) != y).astype(jnp.float32)
        return jnp.square(outputs - y).mean(axis=-1)

    def loss(weights: jax.Array, batch: Split) -> jax.Array:
        """Summed over the rates, so that each probe gets the gradient of its own."""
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
        scores = errors(state[0], validation).mean(axis=0)
        chosen = jnp.where(scores.min() < lowest, state[0][:, scores.argmin(), None], chosen)
        return (state, jnp.minimum(scores.min(), lowest), chosen), errors(state[0], test).mean(0)

    zeros = jnp.zeros((width, len(RATES), classes or train.y.shape[1]))
    keys = jax.random.split(jax.random.key(0), epochs)
    (_, lowest, chosen), tests = jax.lax.scan(
        epoch, ((zeros, zeros, 0), jnp.inf, zeros[:, :1]), keys
    )
    return tests.min(), lowest, errors(chosen, test)[:, 0], chosen[:, 0]
