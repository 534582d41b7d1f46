"""Defines the transformer that every pass shares, and cuts square images into its tokens.

Axes: V views, L tokens in a view, S tokens in all, D width; H and W pixels, P patches, C channels.
"""

import math
from collections.abc import Sequence

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sdm_jax.layers.transformer import Dense, Mlp, attend

# A layout gives V and L for each group of views, in the order of the tokens.
Layout = tuple[tuple[int, int], ...]


class Transformer(nn.Module):
    """A transformer whose layers can alternate between attention within views and across them."""

    depth: int
    heads: int
    dtype: DTypeLike
    alternate: bool = True  # Every other layer, from the first, attends only within each view.
    remat: bool = False

    @nn.compact
    def __call__(self, groups: Sequence[jax.Array], visible: jax.Array) -> list[jax.Array]:
        """Transforms groups of views, each [V, L, D], and returns them in the same shapes.

        `visible` is bool [S, S], and says whether the query of each row may attend to the key of
        each column. A token always sees itself.
        """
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
    """A pre-norm layer of attention and an MLP, with normalised queries and keys."""

    heads: int
    layout: Layout  # Attention stays within each of its views.
    gain: float  # It scales the initial variance of the two output projections.
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array, visible: jax.Array) -> jax.Array:
        """Updates tokens [S, D] under the attention mask `visible`, [S, S]."""
        width = x.shape[-1]
        qkv = Dense(3 * width, self.dtype, name="qkv")(nn.RMSNorm(name="attention_norm")(x))
        q, k, v = einops.rearrange(qkv, "s (three h d) -> three s h d", three=3, h=self.heads)
        q = nn.RMSNorm(dtype=self.dtype, name="q_norm")(q)
        k = nn.RMSNorm(dtype=self.dtype, name="k_norm")(k)
        mixed = []
        for span, shape in _spans(self.layout):
            # Each view's own mask is a block on the diagonal of the whole mask.
            own = jnp.einsum("vqvk->vqk", visible[span, span].reshape(shape * 2))[:, None]
            queries, keys, values = (y[span].reshape(*shape, self.heads, -1) for y in (q, k, v))
            mixed.append(attend(queries, keys, values, False, own).reshape(-1, width))
        x += Dense(width, self.dtype, self.gain, name="out")(jnp.concatenate(mixed))
        mlp = Mlp(4 * width, width, self.dtype, self.gain, name="mlp")
        return x + mlp(nn.RMSNorm(name="mlp_norm")(x))


def _spans(layout: Layout) -> list[tuple[slice, tuple[int, int]]]:
    """Returns each group's slice of the token sequence, with its shape (V, L)."""
    spans = []
    start = 0
    for views, length in layout:
        end = start + views * length
        spans.append((slice(start, end), (views, length)))
        start = end
    return spans


def patchify(images: jax.Array, size: int) -> jax.Array:
    """Cuts images [..., H, W, C] into patches [..., P, size² C], row by row."""
    return einops.rearrange(images, "... (r y) (s x) c -> ... (r s) (y x c)", y=size, x=size)


def unpatchify(patches: jax.Array, size: int) -> jax.Array:
    """Joins patches [..., P, size² C] into square images [..., H, W, C]."""
    rows = math.isqrt(patches.shape[-2])
    pattern = "... (r s) (y x c) -> ... (r y) (s x) c"
    return einops.rearrange(patches, pattern, r=rows, y=size, x=size)


def resize(images: jax.Array, height: int, width: int) -> jax.Array:
    """Resizes images [..., H, W, C] bilinearly. Images of that size already stay as they are."""
    return jax.image.resize(images, (*images.shape[:-3], height, width, images.shape[-1]), "linear")


def positions(side: int, width: int) -> np.ndarray:
    """Returns 2D sine and cosine embeddings [P, D] for a grid of `side` by `side` patches.

    Half a period spans the whole image at the lowest frequency, and one patch at the highest.
    """
    frequencies = np.pi / side * np.geomspace(1, side, width // 4)
    angles = (np.indices((side, side)).reshape(2, -1).T[..., None] + 0.5) * frequencies
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=-1, dtype="f4").reshape(-1, width)


def split_patches(quadrants: jax.Array, side: int) -> jax.Array:
    """Returns the indices [2, P / 2] of the patches in splits A and B.

    `quadrants` is an order of the four quadrants. The first two make split A, and the last two B.
    """
    by_quadrant = einops.rearrange(
        np.arange(side * side), "(a r b s) -> (a b) (r s)", a=2, b=2, r=side // 2
    )
    return jnp.asarray(by_quadrant)[quadrants].reshape(2, -1)
