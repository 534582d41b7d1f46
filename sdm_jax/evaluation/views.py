"""Draws what a model predicts: the paper's four figures, and a video of its stages.

Axes: T frames, S = T - 1 transitions, K steps, N patches, C channels, D width.
"""

import functools
import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from PIL import Image

from sdm_jax.reporting import maps
from sdm_jax.reporting.maps import movie
from sdm_jax.sdm.model import SDM, Tokens
from sdm_jax.sdm.trained import Encoder

COLUMNS = 6  # A figure shows this many frames.
AHEAD = 3  # The extrapolation runs this many steps ahead.
CAPTIONS = dict(
    pca="PCA of the true features, and of each frame's prediction from the one before",
    stage_errors="Distance to the true features in the PCA's space; brighter is worse",
    extrapolation="The last tokens, applied again and again to the model's own prediction",
    swapping="One clip's tokens, applied to another clip's first frame",
)
STAGES = ("no change", "after primary", "after residual")


class Explained(NamedTuple):
    """A clip, with its features, its tokens and the model's prediction after each stage."""

    frames: np.ndarray  # uint8 [T, H, W, 3]
    features: np.ndarray  # [T, N, C]
    tokens: np.ndarray  # [S, 2, D]: primary, then residual
    once: np.ndarray  # [S, N, C]
    twice: np.ndarray
    grid: tuple[int, int]  # the rows and columns of the N patches


def figures(
    encoder: Encoder, frames: np.ndarray, other: np.ndarray | None = None, start: float = 0
) -> dict[str, Image.Image]:
    """Draws the paper's figures, and returns them under the keys of CAPTIONS.

    Args:
        encoder: The trained model.
        frames: A clip [T, H, W, 3] at the model's size, of which the first COLUMNS frames are used.
        other: The first frame of another clip. Without it, the "swapping" figure is left out.
        start: The time of the clip's first frame in seconds, for the labels.
    """
    clip = explain(encoder, frames[:COLUMNS])
    times = [f"{start + t / encoder.config.features.fps:g} s" for t in range(COLUMNS + AHEAD)]
    views = dict(pca=_pca(clip), stage_errors=_errors(clip))
    views["extrapolation"] = _extrapolation(encoder, clip)
    if other is not None:
        views["swapping"] = _swapping(encoder, clip, other)
    return {
        name: maps.grid(CAPTIONS[name], times[: max(map(len, rows.values()))], rows)
        for name, rows in views.items()
    }


def video(encoder: Encoder, frames: np.ndarray, start: float = 0) -> bytes:
    """Returns an MP4 with a picture for each transition, at the model's frame rate."""
    clip, fps = explain(encoder, frames), encoder.config.features.fps
    buffer = io.BytesIO()
    with movie(buffer, fps) as show:
        for page in _pages(clip, start, fps):
            show(page)
    return buffer.getvalue()


def stage_errors(clip: Explained) -> np.ndarray:
    """Returns each patch's error [STAGES, S, N], as a distance in three principal components."""
    true, once, twice = maps.principal_components(clip.features, clip.once, clip.twice)
    return np.linalg.norm(np.stack([true[:-1], once, twice]) - true[1:], axis=-1)


def _pca(clip: Explained) -> maps.Rows:
    true, once, twice = maps.colours(clip.grid, clip.features, clip.once, clip.twice)
    rows = {"frame": list(clip.frames), "features": true}
    return rows | {STAGES[1]: [None, *once], STAGES[2]: [None, *twice]}


def _errors(clip: Explained) -> maps.Rows:
    errors = stage_errors(clip).reshape(len(STAGES), -1, *clip.grid)
    scale = max(np.percentile(errors, 99), 1e-12)
    rows: dict[str, list[Any]] = {"frame": list(clip.frames)}
    for stage, error in zip(STAGES, errors, strict=True):
        heat_maps = map(maps.heat_map, error / scale, clip.frames[1:])
        rows[f"{stage}\nmean {error.mean():.3f}"] = [None, *heat_maps]
    return rows


def _extrapolation(encoder: Encoder, clip: Explained) -> maps.Rows:
    """Rolls out from the first frames only, so that the later frames can check the prediction."""
    seen = max(len(clip.frames) - AHEAD, 2)
    tokens = clip.tokens[seen - 2][None].repeat(AHEAD + 1, axis=0)
    true, ahead = maps.colours(
        clip.grid, clip.features, roll_out(encoder, clip.features[seen - 2], tokens)
    )
    label = f"rolled out, having\nseen {seen} frames"
    return {"frame": list(clip.frames), "features": true, label: [*[None] * (seen - 1), *ahead]}


def _swapping(encoder: Encoder, clip: Explained, other: np.ndarray) -> maps.Rows:
    """Applies the clip's tokens to its own first frame, and to the first frame of another clip."""

    def rolled_out(first: np.ndarray) -> np.ndarray:
        return np.array([first, *roll_out(encoder, first, clip.tokens)])

    other_features = explain(encoder, other[None]).features[0]
    own, swapped = maps.colours(clip.grid, rolled_out(clip.features[0]), rolled_out(other_features))
    return {
        "motion from": list(clip.frames),
        "on its own\nfirst frame": own,
        "other clip": [other],
        "on that frame": swapped,
    }


def _pages(clip: Explained, start: float, fps: float) -> Iterator[Image.Image]:
    """Yields the video's picture for each transition."""
    frames, true, once, twice = _pca(clip).values()
    _, *errors = _errors(clip).values()
    for t in range(1, len(frames)):
        rows = {
            "prediction": [true[t], true[t - 1], once[t], twice[t]],
            "frame, and\neach error": [frames[t], *(x[t] for x in errors)],
        }
        yield maps.grid(f"{start + t / fps:.1f} s", ["truth", *STAGES], rows)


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
