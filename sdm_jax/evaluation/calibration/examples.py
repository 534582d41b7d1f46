"""Gathers what readouts are fitted on: a model's tokens of natural scenes, and the true motion.

Axes: B clips, T frames, S = T - 1 transitions, M examples, D width, K columns of motion.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from sdm_jax.data.batch import Batch
from sdm_jax.data.store import Table
from sdm_jax.scenes.world import truth
from sdm_jax.sdm.matching import fields
from sdm_jax.sdm.model import SDM, Params, Tokens

BATCH = 8  # The model reads this many clips at a time.
# Swapping left and right multiplies the columns of a motion by these signs.
MIRRORED = dict(camera=np.array([-1, 1, 1, -1, 1, -1]), object=np.array([-1, 1, 1]))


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


def from_store(model: SDM, params: Params, table: Table, videos: np.ndarray) -> dict[str, Examples]:
    """Runs the model on stored natural scenes, each played forwards and backwards.

    Args:
        model: The model to run.
        params: Its weights.
        table: The stored features of the scenes.
        videos: The rows of the table to read.

    Returns:
        The primary tokens with the camera's motion under "camera", and the residual tokens with the
        object's motion under "object".
    """
    primary, residual, clips = [], [], []
    for start in tqdm(range(0, len(videos), BATCH), "Reading tokens", unit="batch", mininterval=1):
        rows = videos[start : start + BATCH]
        # The last batch is filled by repeating its clips, so that one compilation serves all.
        stored = [table.read(row) for row in np.resize(rows, BATCH)]
        codes, scales = map(np.array, zip(*stored, strict=True))
        names = (name.split("/") for name in table.names[rows])
        scenes = [truth.geometry(split, int(index), codes.shape[1]) for split, index in names]
        for order in (slice(None), slice(None, None, -1)):
            batch = Batch(codes[:, order], scales[:, order], np.zeros(BATCH, np.int32))
            tokens = jax.device_get(_tokens(model, params, batch))
            primary += list(tokens.primary[: len(rows)])
            residual += list(tokens.residual[: len(rows)])
            clips += [scene.frames(order) for scene in scenes]
    return dict(
        camera=Examples.of(primary, [truth.camera_motion(clip) for clip in clips]),
        object=Examples.of(residual, [truth.object_motion(clip) for clip in clips]),
    )


@functools.partial(jax.jit, static_argnums=0)
def _tokens(model: SDM, params: Params, batch: Batch) -> Tokens:
    return model.bind({"params": params})(batch.features(jnp.float32)).tokens
