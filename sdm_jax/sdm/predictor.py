"""The predictor moves a map by one motion token. Axes are those of `model.py`."""

import functools

import flax.linen as nn
import jax
from jax.typing import DTypeLike

from sdm_jax.layers import rope
from sdm_jax.layers.functions import standardise
from sdm_jax.layers.matmul import stored
from sdm_jax.layers.transformer import Affine, Dense, Mlp, SelfAttention


class TokenAttention(nn.Module):
    """Cross-attention to one token. A softmax over one key is 1, so queries and keys drop out."""

    dtype: DTypeLike

    @nn.compact
    def __call__(self, token: jax.Array) -> jax.Array:
        """Turns a token [..., D] into the update [..., 1, D] that every patch receives."""
        dense = functools.partial(Dense, token.shape[-1], dtype=self.dtype)
        return dense(name="out")(dense(name="v")(token))[..., None, :]


class PredictorBlock(nn.Module):
    """A transformer decoder block whose patches attend to each other and then to one token."""

    grid: tuple[int, int]
    heads: int
    dtype: DTypeLike
    flash: bool

    @nn.compact
    def __call__(self, x: jax.Array, token: jax.Array) -> jax.Array:
        """Updates a map [..., N, D], given a token [..., D]."""
        width = x.shape[-1]
        angles = rope.angles_2d(self.grid, width // self.heads // 2)
        self_norm, mlp_norm = (Affine(name=name)(width) for name in ("self_norm", "mlp_norm"))
        attention = SelfAttention(self.heads, self.dtype, self.flash, name="self_attention")
        from_token = TokenAttention(self.dtype, name="cross_attention")(token)
        x += attention(_standardised(x), angles, self_norm, plus=from_token)
        return x + Mlp(4 * width, width, self.dtype, name="mlp")(_standardised(x), affine=mlp_norm)


def _standardised(x: jax.Array) -> jax.Array:
    return stored(standardise(stored(x)))


class Predictor(nn.Module):
    """A transformer that predicts the next map from a map and a motion token.

    Attributes:
        grid: The rows and columns of patches in a map.
        depth: The number of blocks.
        heads: The number of attention heads.
        dtype: The type of the activations.
        flash: Whether to use cuDNN attention.
        remat: Whether each block's activations are computed again for the gradient.
    """

    grid: tuple[int, int]
    depth: int
    heads: int
    dtype: DTypeLike
    flash: bool = False
    remat: bool = False

    @nn.compact
    def __call__(self, maps: jax.Array, tokens: jax.Array) -> jax.Array:
        """Moves maps [B, S, N, D] by tokens [B, S, D], for all transitions at once."""
        block = nn.remat(PredictorBlock) if self.remat else PredictorBlock
        for i in range(self.depth):
            layer = block(self.grid, self.heads, self.dtype, self.flash, name=f"blocks_{i}")
            maps = layer(maps, tokens)
        return maps
