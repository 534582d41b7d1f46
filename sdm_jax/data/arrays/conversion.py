"""Turns a frame of saved features into what the backbone would have given for it.

Axes: M tokens, L tokens of a frame, N patches, K saved blocks, B chosen blocks, D the backbone's
width, and C channels.
"""

import dataclasses

import numpy as np

from sdm_jax.backbones.vit import ViT
from sdm_jax.data.arrays.files import ArrayFile
from sdm_jax.data.arrays.layouts import Layout
from sdm_jax.errors import UserError

# The typical size of an array's tokens may be this many times above or below that of the checked
# arrays. The first holds where their tokens all had one size, and the second for raw outputs.
NORMALISED_RATIO, RAW_RATIO = 1.1, 3.0


def split_blocks(tokens: np.ndarray, vit: ViT) -> tuple[np.ndarray, np.ndarray]:
    """Splits tokens [M, C] into their blocks [M, K, D] and their brightness samples, if any."""
    blocks, grey = np.split(tokens, [tokens.shape[1] - vit.brightness**2], axis=1)
    return blocks.reshape(len(tokens), -1, vit.width), grey


def normalise(blocks: np.ndarray) -> np.ndarray:
    """Applies the backbone's LayerNorm without weights along the last axis."""
    centred = blocks - blocks.mean(axis=-1, keepdims=True)
    return centred / np.sqrt(np.square(centred).mean(axis=-1, keepdims=True) + 1e-6)


@dataclasses.dataclass(frozen=True, eq=False)
class Conversion:
    """Picks the chosen blocks out of saved tokens, undoes any final norm, and normalises them."""

    vit: ViT
    layout: Layout
    patches: int
    blocks: np.ndarray  # int [B], the place of each chosen block among the saved ones
    gain: np.ndarray  # float32 [B, D]; with `offset`, it undoes the final norm's weights
    offset: np.ndarray  # float32 [B, D]
    sizes: np.ndarray | None = None  # float [2, B], the least and most that a token's size may be

    def __call__(self, tokens: np.ndarray) -> np.ndarray:
        """Converts saved tokens [M, C] to the backbone's features, float32 [M, C]."""
        blocks, grey = self._unweighted(tokens)
        return np.hstack([normalise(blocks).reshape(len(tokens), -1), grey])

    def expecting(self, checked: np.ndarray) -> "Conversion":
        """Returns a conversion that refuses tokens of quite another size than these, [M, C]."""
        sizes = self._unweighted(checked)[0].std(axis=-1)
        low, typical, high = np.quantile(sizes, [0.05, 0.5, 0.95], axis=0)
        are_even = (high < NORMALISED_RATIO * low) & (abs(typical - 1) < NORMALISED_RATIO - 1)
        ratio = np.where(are_even, NORMALISED_RATIO, RAW_RATIO)
        return dataclasses.replace(self, sizes=np.stack([typical / ratio, typical * ratio]))

    def read(self, array: ArrayFile, frame: int) -> tuple[np.ndarray, np.ndarray]:
        """Reads a frame's patch features, float32 [N, C], and its CLS features, [C].

        The mean patch stands in for a CLS token that was not saved.
        """
        tokens = self.layout.read(array, frame)
        if self.sizes is not None:
            size = np.median(self._unweighted(tokens[-self.patches :])[0].std(axis=-1), axis=0)
            if not ((self.sizes[0] <= size) & (size <= self.sizes[1])).all():
                raise UserError(
                    f"{array.name}: the tokens of frame {frame} have another scale than those "
                    "that were checked against their videos, so they are padding, or come from "
                    "another backbone, block or norm. Extract it as those were."
                )
        features = self(tokens)
        patches = features[-self.patches :]
        return patches, features[0] if len(features) > self.patches else patches.mean(axis=0)

    def _unweighted(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        blocks, grey = split_blocks(tokens, self.vit)
        return blocks[:, self.blocks] * self.gain + self.offset, grey
