"""Fits one readout's small network. `sdm_jax.readout.outputs` is what it computes.

Axes: M examples, D width, G bands, H hidden channels, L layers, K columns of motion.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

from sdm_jax.evaluation.calibration.examples import Examples
from sdm_jax.sdm.matching import grid
from sdm_jax.sdm.readout import Network, outputs

SIZES = dict(camera=(160, 3), object=(64, 2))  # H and L; the object's has far fewer examples
MASK_OUTLINE = 15  # the first coefficients of a residual token's mask
BATCH = 512
RATE, REFIT_RATE = 3e-3, 2e-4
CHECKS = 10  # on the validation examples, besides one before the first step
FIXED = ("bands", "units")


def fresh(of: str, examples: Examples, seed: int) -> Network:
    """For "camera" or "object"."""
    width, columns = examples.tokens.shape[1], examples.motion.shape[1]
    hidden, layers = SIZES[of]
    if of == "camera":  # A turn dwarfs the parallax, which shows only in the higher degrees.
        degree = np.tile(grid.degrees(width // 2).sum(axis=1), 2)
        members = degree >= np.arange(4)[:, None]
    else:  # The motion, and the mask's outline. With its detail, the network would overfit.
        part = np.digitize(np.arange(width), [2 * grid.AFFINE, 2 * grid.AFFINE + MASK_OUTLINE])
        members = part == np.arange(2)[:, None]
    parts = examples.tokens[:10_000, None] * members
    parts /= np.linalg.norm(parts, axis=-1, keepdims=True) + 1e-2
    rng = np.random.default_rng(seed)

    def normal(*shape: int, gain: float = 1) -> np.ndarray:
        return rng.normal(0, gain / np.sqrt(shape[-2]), shape)

    network = dict(
        bands=members / (np.sqrt(np.square(parts).mean(axis=0)) + 1e-3),
        units=grid.UNIT * np.array([1, 1, 1, *np.degrees([1, 1, 1])])[:columns],
        entry=normal(len(members) * (width + 1), hidden),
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
    """The network as it was when it did best on `validation`, which may be as it was given.

    Args:
        pools: Examples, each with its share of a batch.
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

    score, state, rng = jax.jit(_loss), optimizer.init(weights), np.random.default_rng(0)
    best = (float(score(weights, fixed, validation)), weights)
    for done in tqdm(range(1, steps + 1), "Fitting a readout", mininterval=1):
        drawn = [(x, rng.integers(len(x.tokens), size=round(share * BATCH))) for x, share in pools]
        batch = Examples.of([x.tokens[i] for x, i in drawn], [x.motion[i] for x, i in drawn])
        weights, state = step(weights, state, batch)
        if (steps - done) % max(steps // CHECKS, 1) == 0:
            best = min(
                best, (float(score(weights, fixed, validation)), weights), key=lambda x: x[0]
            )
    return fixed | jax.device_get(best[1])


def _loss(weights: Network, fixed: Network, batch: Examples) -> jax.Array:
    """Errors count as shares of the motion's size, so that slow clips matter as fast ones do.

    A direction has a term of its own, or that of a small step beside a large turn would not be
    learned.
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
