"""Scores motion masks: the model's own, and those that a small probe reads from frozen features.

Axes: N frames of a clip, M frames in all, P patches, D width, H and W pixels.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from PIL import Image
from scipy.special import expit
from tqdm import tqdm

from sdm_jax.evaluation.scr4tch import metrics
from sdm_jax.evaluation.scr4tch.metrics import Comparison
from sdm_jax.scr4tch import layers
from sdm_jax.scr4tch.reconstruction import windows
from sdm_jax.scr4tch.trained import Trained

# These are the probe's width, its batch size and its peak learning rate.
CHANNELS, BATCH, RATE = 16, 8, 3e-3
THRESHOLD_NOTE = "A pixel counts as moving above 0.5."
NOTE = (
    f"{THRESHOLD_NOTE} The probe is a linear projection and two convolutional "
    "residual blocks on the bootstrap's last features, fitted to true masks of other clips."
)


class Labelled(NamedTuple):
    """One clip with its true motion masks."""

    frames: np.ndarray  # uint8 [N, H, W, 3]
    masks: np.ndarray  # int8 [N, H, W]: 1 is moving, 0 is static and -1 is undecided


class Probe(nn.Module):
    """A linear projection from patches to pixels, and two convolutional residual blocks."""

    patch_size: int

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        """Maps patch features [M, P, D] to mask logits [M, H, W]."""
        x = layers.unpatchify(nn.Dense(CHANNELS * self.patch_size**2)(features), self.patch_size)
        for _ in range(2):
            x += nn.Conv(CHANNELS, (3, 3))(nn.gelu(nn.Conv(CHANNELS, (3, 3))(nn.gelu(x))))
        return nn.Dense(1)(x)[..., 0]


def scores(
    model: Trained, train: list[Labelled], test: list[Labelled], steps: int
) -> list[Comparison]:
    """Scores the model's own masks, which never saw a label, and those of a fitted probe.

    Args:
        model: The model. The probe is also fitted to an untrained copy of it, as a control.
        train: The clips to which the probe is fitted.
        test: The clips that are scored. Undecided pixels are left out.
        steps: The number of steps for which the probe is trained.
    """
    true = np.concatenate([x.masks for x in test])
    clips = tqdm(test, "Predicting masks", mininterval=1)
    own = np.concatenate([model.latents(x.frames).mask_logits for x in clips]) > 0
    probed = [_probe_logits(x, train, test, steps) > 0 for x in (model, model.untrained())]
    return _compared("mask", true, own) + _compared("probe", true, *probed)


def whole_video_scores(model: Trained, videos: Iterable[Labelled]) -> list[Comparison]:
    """Scores the masks that `sdm reconstruct` gives, with `matching`, for videos of any size.

    The masks are enlarged to the size of the true ones. Untrained, such a model gives the masks of
    its estimate, which are the baseline.
    """
    rows = []
    for video in tqdm(videos, "Predicting masks", unit="video", mininterval=1):
        views = ((x, view) for x in windows.join(model, video.frames) for view in x.new)
        for true, (window, view) in zip(video.masks, views, strict=True):
            assert window.estimate
            guesses = window.scene.masks[view], expit(window.estimate.mask_logits[view])
            images = (Image.fromarray(np.asarray(x)) for x in guesses)
            enlarged = (x.resize(true.shape[::-1], Image.Resampling.BILINEAR) for x in images)
            rows.append([true.ravel(), *(np.asarray(x).ravel() > 0.5 for x in enlarged)])
    return _compared("mask", *map(np.concatenate, zip(*rows, strict=True)))


def _compared(name: str, labels: np.ndarray, *guesses: np.ndarray) -> list[Comparison]:
    """Scores our boolean masks, and then any untrained model's, on the pixels that are decided."""
    decided, true = labels >= 0, labels[labels >= 0] > 0
    ours, *untrained = (metrics.mask_scores(x[decided], true) for x in guesses)
    everything = metrics.mask_scores(np.ones_like(true), true)
    baselines = dict(zip(("all moving", "untrained"), (everything, *untrained), strict=False))
    return [
        Comparison(f"{name} {x}", ours[x], {kind: y[x] for kind, y in baselines.items()})
        for x in ours
    ]


def _probe_logits(
    model: Trained, train: list[Labelled], test: list[Labelled], steps: int
) -> np.ndarray:
    """Fits a probe to the training clips, and returns its logits [M, H, W] on the test clips."""
    clips = tqdm(train, "Reading features", mininterval=1)
    features = np.concatenate([model.latents(x.frames).features for x in clips])
    masks = np.concatenate([x.masks for x in train])
    probe = Probe(model.model.patch_size)
    params = jax.jit(probe.init)(jax.random.key(0), features[:1])
    optimizer = optax.adam(optax.cosine_decay_schedule(RATE, steps))
    state = TrainState.create(apply_fn=jax.jit(probe.apply), params=params, tx=optimizer)
    batches = np.random.default_rng(0).integers(len(features), size=(steps, BATCH))
    for rows in tqdm(batches, "Fitting the mask probe", mininterval=1):
        state = _step(state, features[rows], masks[rows])
    logits = [state.apply_fn(state.params, model.latents(x.frames).features) for x in test]
    return np.concatenate(logits)


@jax.jit
def _step(state: TrainState, features: jax.Array, masks: jax.Array) -> TrainState:
    def loss(params: Any) -> jax.Array:
        costs = optax.sigmoid_binary_cross_entropy(state.apply_fn(params, features), masks > 0)
        return (costs * (masks >= 0)).mean()

    return state.apply_gradients(grads=jax.grad(loss)(state.params))
