"""What readouts are fitted on: a model's tokens of natural scenes, beside the true motion.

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
from sdm_jax.data.world import truth
from sdm_jax.sdm.matching import fields
from sdm_jax.sdm.model import SDM, Params, Tokens

BATCH = 8  # clips
# What each column is multiplied by when left and right are swapped.
MIRRORED = dict(camera=np.array([-1, 1, 1, -1, 1, -1]), object=np.array([-1, 1, 1]))


class Examples(NamedTuple):
    tokens: np.ndarray  # [M, D]
    motion: np.ndarray  # [M, K]

    @classmethod
    def of(cls, tokens: Sequence[np.ndarray], motions: Sequence[np.ndarray]) -> Self:
        """From clips' rows, less those whose motion is unknown."""
        x, y = (np.concatenate(parts, dtype=np.float32) for parts in (tokens, motions))
        known = np.isfinite(y).all(axis=1)
        return cls(x[known], y[known])

    def with_mirror_images(self, of: str) -> "Examples":
        signs = fields.mirror_signs(self.tokens.shape[1])[of == "object"]
        return Examples.of(
            [self.tokens, self.tokens * signs], [self.motion, self.motion * MIRRORED[of]]
        )


def from_store(model: SDM, params: Params, table: Table, videos: np.ndarray) -> dict[str, Examples]:
    """By "camera" and "object", from rows of a table of natural scenes, each played both ways."""
    primary, residual, clips = [], [], []
    for start in tqdm(range(0, len(videos), BATCH), "Reading tokens", unit="batch", mininterval=1):
        rows = videos[start : start + BATCH]
        codes, scales = map(np.array, zip(*map(table.read, np.resize(rows, BATCH)), strict=True))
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
