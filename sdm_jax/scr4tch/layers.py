"""Defines the transformer that every pass shares, and cuts square images into its tokens.

Axes: V views, L tokens in a view, S tokens in all, D width; H and W pixels, P patches, C channels.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sdm_jax.layers.transformer import Dense, Mlp, attend

# A layout gives V and L for each group of views, in the order of the tokens.
Layout = Sequence[tuple[int, ...]]

UNROLLED = 4  # A deeper transformer is a loop over its layers, or it would take long to compile.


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
        layout = [x.shape[:2] for x in groups]
        x = jnp.concatenate([x.reshape(-1, x.shape[-1]) for x in groups]).astype(jnp.float32)
        visible = visible | jnp.eye(len(x), dtype=bool)
        cycle: list[Any] = [layout, [(1, len(x))]] if self.alternate else [[(1, len(x))]]
        masks = [_masks(visible, views) for views in cycle]
        block = nn.remat(Block) if self.remat else Block
        if self.is_initializing() or self.depth <= UNROLLED or self.depth % len(cycle):
            for i in range(self.depth):
                layer = block(self.heads, self.dtype, 1 / (2 * i + 2), name=f"block{i}")
                x = layer(x, masks[i % len(cycle)])
        else:
            apply: Any = block(self.heads, self.dtype, parent=None).apply

            def one_cycle(x: jax.Array, weights: Any) -> tuple[jax.Array, None]:
                for own, mask in zip(weights, masks, strict=True):
                    x = apply({"params": own}, x, mask)
                return x, None

            weights = [self.variables["params"][f"block{i}"] for i in range(self.depth)]
            cycles = (weights[i : i + len(cycle)] for i in range(0, self.depth, len(cycle)))
            x, _ = jax.lax.scan(one_cycle, x, jax.tree.map(lambda *w: jnp.stack(w), *cycles))
        x = nn.RMSNorm(name="norm")(x)
        return _grouped(x, layout)


class Block(nn.Module):
    """A pre-norm layer of attention and an MLP, with normalised queries and keys."""

    heads: int
    dtype: DTypeLike
    gain: float = 1.0  # It scales the initial variance of the two output projections.

    @nn.compact
    def __call__(self, x: jax.Array, masks: Sequence[jax.Array]) -> jax.Array:
        """Updates tokens [S, D], which attend within their views, under each group's `_masks`."""
        width = x.shape[-1]
        qkv = Dense(3 * width, self.dtype, name="qkv")(nn.RMSNorm(name="attention_norm")(x))
        q, k, v = einops.rearrange(qkv, "s (three h d) -> three s h d", three=3, h=self.heads)
        q = nn.RMSNorm(dtype=self.dtype, name="q_norm")(q)
        k = nn.RMSNorm(dtype=self.dtype, name="k_norm")(k)
        groups = (_grouped(y, [mask.shape[::2] for mask in masks]) for y in (q, k, v))
        mixed = [
            attend(queries, keys, values, False, mask).reshape(-1, width)
            for queries, keys, values, mask in zip(*groups, masks, strict=True)
        ]
        x += Dense(width, self.dtype, self.gain, name="out")(jnp.concatenate(mixed))
        mlp = Mlp(4 * width, width, self.dtype, self.gain, name="mlp")
        return x + mlp(nn.RMSNorm(name="mlp_norm")(x))


def _spans(layout: Layout) -> list[slice]:
    """Returns each group's slice of the token sequence."""
    ends = itertools.accumulate(map(math.prod, layout), initial=0)
    return [slice(*pair) for pair in itertools.pairwise(ends)]


def _grouped(x: jax.Array, layout: Layout) -> list[jax.Array]:
    """Cuts tokens [S, ...] into their groups, each [V, L, ...]."""
    spans = zip(_spans(layout), layout, strict=True)
    return [x[span].reshape(*shape, *x.shape[1:]) for span, shape in spans]


def _masks(visible: jax.Array, layout: Layout) -> list[jax.Array]:
    """Returns each group's masks [V, 1, L, L], the blocks on the diagonal of the whole [S, S]."""
    spans = zip(_spans(layout), layout, strict=True)
    return [jnp.einsum("vqvk->vqk", visible[x, x].reshape(size * 2))[:, None] for x, size in spans]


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
