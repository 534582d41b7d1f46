"""The transformer that every pass shares. Axes: V views, L tokens of a view, S all, D width."""

from collections.abc import Sequence

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sdm_jax.layers.transformer import Dense, Mlp, attend

Layout = tuple[tuple[int, int], ...]  # V and L of each group of views, in the tokens' order


class Transformer(nn.Module):
    depth: int
    heads: int
    dtype: DTypeLike
    alternate: bool = True  # Every other layer, from the first, keeps within each view.
    remat: bool = False

    @nn.compact
    def __call__(self, groups: Sequence[jax.Array], visible: jax.Array) -> list[jax.Array]:
        """Groups of views [V, L, D] to the same. `visible` is bool [S, S], by query and key."""
        layout = tuple((x.shape[0], x.shape[1]) for x in groups)
        x = jnp.concatenate([x.reshape(-1, x.shape[-1]) for x in groups]).astype(jnp.float32)
        visible = visible | np.eye(len(x), dtype=bool)
        block = nn.remat(Block) if self.remat else Block
        for i in range(self.depth):
            views = layout if self.alternate and i % 2 == 0 else ((1, len(x)),)
            x = block(self.heads, views, 1 / (2 * i + 2), self.dtype, name=f"block{i}")(x, visible)
        x = nn.RMSNorm(name="norm")(x)
        return [x[span].reshape(*shape, -1) for span, shape in _spans(layout)]


class Block(nn.Module):
    heads: int
    layout: Layout  # Attention stays within each of its views.
    gain: float
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array, visible: jax.Array) -> jax.Array:
        """[S, D] to [S, D]."""
        width = x.shape[-1]
        qkv = Dense(3 * width, self.dtype, name="qkv")(nn.RMSNorm(name="attention_norm")(x))
        q, k, v = einops.rearrange(qkv, "s (three h d) -> three s h d", three=3, h=self.heads)
        q = nn.RMSNorm(dtype=self.dtype, name="q_norm")(q)
        k = nn.RMSNorm(dtype=self.dtype, name="k_norm")(k)
        mixed = []
        for span, shape in _spans(self.layout):
            own = jnp.einsum("vqvk->vqk", visible[span, span].reshape(shape * 2))[:, None]
            queries, keys, values = (y[span].reshape(*shape, self.heads, -1) for y in (q, k, v))
            mixed.append(attend(queries, keys, values, False, own).reshape(-1, width))
        x += Dense(width, self.dtype, self.gain, name="out")(jnp.concatenate(mixed))
        mlp = Mlp(4 * width, width, self.dtype, self.gain, name="mlp")
        return x + mlp(nn.RMSNorm(name="mlp_norm")(x))


def _spans(layout: Layout) -> list[tuple[slice, tuple[int, int]]]:
    ends = np.cumsum([views * length for views, length in layout]).tolist()
    return [(slice(end - v * n, end), (v, n)) for end, (v, n) in zip(ends, layout, strict=True)]
