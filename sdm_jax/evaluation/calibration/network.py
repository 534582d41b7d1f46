"""Fits the small network that reads motion from the tokens of a model with matching.

`sdm_jax.sdm.readout.outputs` is its forward pass.

Axes: M examples, D width, G bands, H hidden channels, L layers, K columns of motion.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

from sdm_jax.evaluation.calibration.examples import Examples
from sdm_jax.layers import grid
from sdm_jax.sdm.readout import Network, outputs

# These are H and L. Only the camera's fields have simulated examples enough for the larger.
SIZES = dict(camera=(160, 3), object=(64, 2))
MASK_OUTLINE = 15  # This many leading coefficients of a residual token's mask give its outline.
BATCH = 512
RATE, REFIT_RATE = 3e-3, 2e-4
CHECKS = 10  # The validation loss is computed this many times, and once before the first step.
FIXED = ("bands", "units")  # These tensors are not trained.


def init_network(of: str, examples: Examples, seed: int) -> Network:
    """Returns a randomly initialised network.

    Args:
        of: Whose motion it reads, "camera" or "object".
        examples: Training examples, which set its input and output sizes and the bands' scales.
        seed: The seed of its weights.
    """
    width, columns = examples.tokens.shape[1], examples.motion.shape[1]
    hidden, layers = SIZES[of]
    if of == "camera":
        # A rotation dwarfs the parallax, which shows only in the higher polynomial degrees.
        degree = np.tile(grid.degrees(width // 2).sum(axis=1), 2)
        in_band = degree >= np.arange(4)[:, None]
    else:
        # The bands are the motion and the mask's outline. With the mask's detail, it would overfit.
        band = np.digitize(np.arange(width), [2 * grid.AFFINE, 2 * grid.AFFINE + MASK_OUTLINE])
        in_band = band == np.arange(2)[:, None]
    banded = examples.tokens[:10_000, None] * in_band
    banded /= np.linalg.norm(banded, axis=-1, keepdims=True) + 1e-2
    rng = np.random.default_rng(seed)

    def normal(*shape: int, gain: float = 1) -> np.ndarray:
        return rng.normal(0, gain / np.sqrt(shape[-2]), shape)

    network = dict(
        bands=in_band / (np.sqrt(np.square(banded).mean(axis=0)) + 1e-3),
        units=grid.UNIT * np.array([1, 1, 1, *np.degrees([1, 1, 1])])[:columns],
        entry=normal(len(in_band) * (width + 1), hidden),
        entry_bias=np.zeros(hidden),
        up=normal(layers, hidden, 2 * hidden),
        up_bias=np.zeros((layers, 2 * hidden)),
        down=normal(layers, hidden, hidden, gain=0.3),
        weight=normal(hidden, columns + columns // 3 + 1, gain=0.1),
        bias=np.zeros(columns + columns // 3 + 1),
    )
    return {name: x.astype(np.float32) for name, x in network.items()}


def fit(
    network: Network,
    pools: Sequence[tuple[Examples, float]],
    validation: Examples,
    steps: int,
    rate: float,
) -> Network:
    """Trains a network, and returns it as it was when it did best on `validation`.

    That may be the network as it was given.

    Args:
        network: The network to start from.
        pools: Sets of training examples, each with the fraction of a batch that is drawn from it.
        validation: The examples that pick the best weights.
        steps: The number of optimiser steps.
        rate: The peak learning rate.
    """
    fixed = {name: network[name] for name in FIXED}
    weights = {name: x for name, x in network.items() if name not in FIXED}
    matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
    optimizer = optax.contrib.muon(
        optax.warmup_cosine_decay_schedule(0, rate, steps // 20, steps + 1),
        weight_decay=0.05,
        consistent_rms=0.2,
        muon_weight_dimension_numbers={x: None if "bias" in x else matrix for x in weights},
    )

    @jax.jit
    def step(weights: Network, state: optax.OptState, batch: Examples) -> tuple:
        updates, state = optimizer.update(jax.grad(_loss)(weights, fixed, batch), state, weights)
        return optax.apply_updates(weights, updates), state

    loss = jax.jit(_loss)
    state = optimizer.init(weights)
    rng = np.random.default_rng(0)
    best_loss, best_weights = float(loss(weights, fixed, validation)), weights
    for done in tqdm(range(1, steps + 1), "Fitting a readout", mininterval=1):
        tokens, motions = [], []
        for pool, fraction in pools:
            rows = rng.integers(len(pool.tokens), size=round(fraction * BATCH))
            tokens.append(pool.tokens[rows])
            motions.append(pool.motion[rows])
        weights, state = step(weights, state, Examples.of(tokens, motions))
        if (steps - done) % max(steps // CHECKS, 1) == 0:
            validation_loss = float(loss(weights, fixed, validation))
            if validation_loss < best_loss:
                best_loss, best_weights = validation_loss, weights
    return fixed | jax.device_get(best_weights)


def _loss(weights: Network, fixed: Network, batch: Examples) -> jax.Array:
    """Returns the mean loss, with errors relative to the motion's size.

    Relative errors make slow clips matter as much as fast ones. Directions have a term of their
    own, or the direction of a small translation beside a large rotation would not be learned.
    """

    def length(vectors: jax.Array) -> jax.Array:
        return jnp.sqrt(jnp.square(vectors).sum(axis=-1) + 1e-10)

    directions, lengths, still = outputs(weights | fixed, batch.tokens, jnp)
    true = (batch.motion / fixed["units"]).reshape(directions.shape)
    moves = length(true) > 1e-4
    scale = length(true).sum(axis=1, keepdims=True) + 0.05
    error = length(directions * lengths[..., None] - true) / scale
    error += moves * length(directions - true / length(true)[..., None]) / 2
    moving = moves.any(axis=1)
    gate = optax.sigmoid_binary_cross_entropy(still, ~moving)
    return (moving * error.sum(axis=1) + gate / 2).mean()
