"""Computes what a trained model predicts: after each stage, further ahead, and for another clip.

Axes: T frames, S = T - 1 transitions, K steps, N patches, C channels, D width.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from sdm_jax.sdm.model import SDM, Tokens
from sdm_jax.sdm.trained import Encoder


class Explained(NamedTuple):
    """A clip, with its features, its tokens and the model's prediction after each stage."""

    frames: np.ndarray  # uint8 [T, H, W, 3]
    features: np.ndarray  # [T, N, C]
    tokens: np.ndarray  # [S, 2, D]: primary, then residual
    once: np.ndarray  # [S, N, C]
    twice: np.ndarray
    grid: tuple[int, int]  # the rows and columns of the N patches


def explain(encoder: Encoder, frames: np.ndarray) -> Explained:
    """Runs the model over frames [T, H, W, 3], which must already have the model's size."""
    features = encoder.backbone(frames)
    features = np.asarray(encoder.projection(features)) if encoder.projection else features
    tokens = []
    once, twice = np.empty((2, *features[1:].shape), np.float32)
    last = encoder.model.bind({"params": encoder.params}).initial_tokens(1)
    for t in range(len(once)):
        last, once[t], twice[t] = _explain_transition(
            encoder.model, encoder.params, features[t : t + 2], last
        )
        tokens.append(np.hstack(last).reshape(-1, encoder.model.width))
    return Explained(frames, features, np.array(tokens), once, twice, encoder.model.grid)


def roll_out(encoder: Encoder, features: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Moves features [N, C] by each of the token pairs [K, 2, D] in order, and returns [K, N, C].

    Each step goes through the head and the fusion again, because no loss trains a predictor's
    output to be a fused map.
    """
    predictions = []
    for pair in tokens:
        features = _predict(encoder.model, encoder.params, features, pair)
        predictions.append(features)
    return np.stack(predictions)


@functools.partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def _explain_transition(
    model: SDM, params: Any, pair: jax.Array, last: Tokens
) -> tuple[Tokens, jax.Array, jax.Array]:
    """Returns the tokens [1, D], `once` and `twice` [N, C] of two frames' features [2, N, C]."""
    sdm = model.bind({"params": params})
    (p, r), once, twice = sdm(pair[None], last)
    return Tokens(p[0], r[0]), sdm.features(once[0, 0]), sdm.features(twice[0, 0])


@functools.partial(jax.jit, static_argnums=0)
def _predict(model: SDM, params: Any, features: jax.Array, tokens: jax.Array) -> jax.Array:
    """Returns the prediction `twice` [N, C], given features [N, C] and a pair of tokens [2, D]."""
    sdm = model.bind({"params": params})
    both = Tokens(tokens[None, :1], tokens[1:].reshape(1, 1, -1))  # A variant may have more.
    moved = sdm.predict(sdm.maps(features)[None, None], both)
    return sdm.features(moved.twice[0, 0])
