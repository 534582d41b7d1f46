"""The predictor: moves a map by one motion token. Axes are those of `sdm.py`."""

import functools

import flax.linen as nn
import jax
from jax.typing import DTypeLike

from sdm_jax.layers import rope
from sdm_jax.layers.transformer import Dense, Mlp, SelfAttention


class TokenAttention(nn.Module):
    """Cross-attention to one token. A softmax over one key is 1, so queries and keys drop out."""

    dtype: DTypeLike

    @nn.compact
    def __call__(self, token: jax.Array) -> jax.Array:
        """[..., D] to [..., 1, D], which every patch receives."""
        dense = functools.partial(Dense, token.shape[-1], dtype=self.dtype)
        return dense(name="out")(dense(name="v")(token))[..., None, :]


class PredictorBlock(nn.Module):
    heads: int
    dtype: DTypeLike
    flash: bool

    @nn.compact
    def __call__(self, x: jax.Array, token: jax.Array) -> jax.Array:
        """A map [..., N, D] and a token [..., D] to a map."""
        patches, width = x.shape[-2:]
        angles = rope.angles_2d(patches, width // self.heads // 2)
        norm = functools.partial(nn.LayerNorm, dtype=self.dtype)
        attention = SelfAttention(self.heads, self.dtype, self.flash, name="self_attention")
        x += attention(norm(name="self_norm")(x), angles)
        x += TokenAttention(self.dtype, name="cross_attention")(token)
        return x + Mlp(4 * width, width, self.dtype, name="mlp")(norm(name="mlp_norm")(x))


class Predictor(nn.Module):
    depth: int
    heads: int
    dtype: DTypeLike
    flash: bool = False
    remat: bool = False

    @nn.compact
    def __call__(self, maps: jax.Array, tokens: jax.Array) -> jax.Array:
        """Maps [B, S, N, D] and tokens [B, S, D] to the next maps, all transitions at once."""
        block = nn.remat(PredictorBlock) if self.remat else PredictorBlock
        for i in range(self.depth):
            maps = block(self.heads, self.dtype, self.flash, name=f"blocks_{i}")(maps, tokens)
        return maps
