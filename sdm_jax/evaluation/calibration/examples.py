"""Gathers what readouts are fitted on: a model's tokens of natural scenes, and the true motion.

Axes: B clips, T frames, S = T - 1 transitions, M examples, D width, K columns of motion.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from tqdm import tqdm

from sdm_jax.data.sources.source import clip_name
from sdm_jax.data.store import Table
from sdm_jax.scenes.world import truth
from sdm_jax.scenes.world.clips import render_clip
from sdm_jax.sdm.matching import fields
from sdm_jax.sdm.model import SDM, Params, Tokens
from sdm_jax.sdm.trained import Encoder
from sdm_jax.video.images import resize
from sdm_jax.video.sizes import longer_side

BATCH = 8  # The model reads this many clips at a time.
# Swapping left and right multiplies the columns of a motion by these signs.
MIRRORED = dict(camera=np.array([-1, 1, 1, -1, 1, -1]), object=np.array([-1, 1, 1]))

Read = Callable[[str, int], Any]  # It gives a scene's features [T, N, C], by its split and index.


class Examples(NamedTuple):
    """The tokens of M transitions, and the true motion of each."""

    tokens: np.ndarray  # [M, D]
    motion: np.ndarray  # [M, K]

    @classmethod
    def of(cls, tokens: Sequence[np.ndarray], motions: Sequence[np.ndarray]) -> Self:
        """Concatenates the rows of several clips, and drops those whose motion is unknown."""
        x, y = (np.concatenate(arrays, dtype=np.float32) for arrays in (tokens, motions))
        known = np.isfinite(y).all(axis=1)
        return cls(x[known], y[known])

    def with_mirror_images(self, of: str) -> "Examples":
        """Appends each example with left and right swapped. `of` is "camera" or "object"."""
        signs = fields.mirror_signs(self.tokens.shape[1])[of == "object"]
        return Examples.of(
            [self.tokens, self.tokens * signs], [self.motion, self.motion * MIRRORED[of]]
        )


def stored(table: Table) -> Read:
    """Returns a reader of the natural scenes in a store."""
    rows = {name: row for row, name in enumerate(table.names)}

    def read(split: str, index: int) -> np.ndarray:
        codes, scales = table.read(rows[clip_name(split, index)])
        return codes * scales[:, None]

    return read


def rendered(model: Encoder) -> Read:
    """Returns a reader that renders each scene, and runs a model's backbone on it."""
    frames, size = model.config.data.frames, model.config.features.image_size
    features = jax.jit(model.features)

    def read(split: str, index: int) -> np.ndarray:
        clip = render_clip(split, index, frames, longer_side(size))
        return features(model.weights, resize(clip.frames, size))

    return read


def of_scenes(
    model: SDM, params: Params, read: Read, split: str, indices: range
) -> dict[str, Examples]:
    """Runs the model on some of a split's natural scenes, each played forwards and backwards.

    Returns:
        The primary tokens with the camera's motion under "camera", and the residual tokens with the
        object's motion under "object".
    """
    primary, residual, clips = [], [], []
    for start in tqdm(range(0, len(indices), BATCH), "Reading tokens", unit="batch", mininterval=1):
        chosen = indices[start : start + BATCH]
        features = np.array([read(split, index) for index in chosen])
        # The last batch is filled by repeating its clips, so that one compilation serves all.
        features = np.resize(features, (BATCH, *features.shape[1:]))
        scenes = [truth.geometry(split, index, features.shape[1]) for index in chosen]
        for order in (slice(None), slice(None, None, -1)):
            tokens = jax.device_get(_tokens(model, params, features[:, order]))
            primary += list(tokens.primary[: len(chosen)])
            residual += list(tokens.residual[: len(chosen)])
            clips += [scene.frames(order) for scene in scenes]
    return dict(
        camera=Examples.of(primary, [truth.camera_motion(clip) for clip in clips]),
        object=Examples.of(residual, [truth.object_motion(clip) for clip in clips]),
    )


@functools.partial(jax.jit, static_argnums=0)
def _tokens(model: SDM, params: Params, features: jax.Array) -> Tokens:
    return model.bind({"params": params})(features).tokens
