"""The extractor reads the change between two maps into motion tokens, one pair after another.

Work on whole maps is done before the scan over time, which then handles only the Q queries.

Axes are those of `model.py`, and: M motion tokens, Q queries (the motion tokens and the registers),
H heads, d head size. A pair of maps has 2N patches, the source's and then the target's.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sdm_jax.layers import rope
from sdm_jax.layers.deferred import deferred, scan
from sdm_jax.layers.functions import softmax
from sdm_jax.layers.matmul import matmul, stored
from sdm_jax.layers.transformer import TOKEN_INIT, Dense, LayerNorm, Mlp, SelfAttention


class Memory(NamedTuple):
    """What the blocks attend to in a pair of maps."""

    keys: list[jax.Array]  # for each block [..., H, 2N, d], rotated by their place and time
    patches: jax.Array  # [..., 2N, D]


class HeadwiseDense(nn.Module):
    """A dense layer in which every head has an input of its own."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Projects each head's input [B, H, Q, D] and joins the heads into [B, Q, D]."""
        _, heads, queries, width = x.shape
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (width, width))
        bias = self.param("bias", nn.initializers.zeros, (width,))

        def project(x: jax.Array, weights: Any) -> jax.Array:
            kernel, bias = weights
            y = jnp.einsum("bhqc,chd->bqhd", x, kernel.astype(x.dtype).reshape(width, heads, -1))
            return (y.reshape(-1, queries, width) + bias).astype(x.dtype)

        return deferred(project, x, (kernel, bias))


class PairAttention(nn.Module):
    """Cross-attention to a pair of maps, whose keys `Extractor` has made with the layer `k`."""

    width: int
    heads: int
    dtype: DTypeLike

    def setup(self) -> None:
        self.q, self.k, self.out = (Dense(self.width, dtype=self.dtype) for _ in range(3))
        self.v = HeadwiseDense()

    def __call__(self, x: jax.Array, keys: jax.Array, patches: jax.Array) -> jax.Array:
        """Lets queries [B, Q, D] attend to keys [B, H, 2N, d] and patches, giving [B, Q, D]."""
        q = self.q(x).reshape(*x.shape[:2], self.heads, keys.shape[-1]).swapaxes(1, 2)
        logits = deferred(lambda q, keys: matmul(keys, q.mT, jnp.float32).mT, q, keys)
        weights = softmax(logits * q.shape[-1] ** -0.5, self.dtype)  # [B, H, Q, 2N]
        # The weights sum to 1, so projecting their average equals averaging projected patches.
        average = deferred(matmul, jax.lax.collapse(weights, 1, 3), patches)
        return self.out(self.v(average.reshape(*weights.shape[:-1], self.width)))


class ExtractorBlock(nn.Module):
    """A transformer decoder block whose queries attend to each other and then to two maps."""

    width: int
    heads: int
    dtype: DTypeLike

    def setup(self) -> None:
        self.self_norm, self.cross_norm, self.mlp_norm = (LayerNorm(self.dtype) for _ in range(3))
        self.self_attention = SelfAttention(self.heads, self.dtype)
        self.cross_attention = PairAttention(self.width, self.heads, self.dtype)
        self.mlp = Mlp(4 * self.width, self.width, self.dtype)

    def __call__(
        self, x: jax.Array, keys: jax.Array, patches: jax.Array, kept: int | None
    ) -> jax.Array:
        """Updates the float32 queries [B, Q, D], and returns all or the first `kept`."""
        x = (x + self.self_attention(self.self_norm(x)))[:, :kept]
        x += self.cross_attention(self.cross_norm(x), keys, patches)
        return x + self.mlp(self.mlp_norm(x))


class Extractor(nn.Module):
    """A recurrent transformer that updates the motion tokens from each pair of maps.

    Attributes:
        grid: The rows and columns of patches in a map.
        width: The width D of the tokens and maps.
        depth: The number of blocks.
        heads: The number of attention heads.
        register_count: The number of learned queries that join the motion tokens.
        dtype: The type of the activations.
        unroll: The number of transitions in each iteration of the scan.
    """

    grid: tuple[int, int]
    width: int
    depth: int
    heads: int
    register_count: int
    dtype: DTypeLike
    unroll: int = 1

    def setup(self) -> None:
        self.registers = self.param("registers", TOKEN_INIT, (self.register_count, self.width))
        self.map_norm = LayerNorm(self.dtype)
        self.blocks = [
            ExtractorBlock(self.width, self.heads, self.dtype) for _ in range(self.depth)
        ]
        self.out_norm = LayerNorm(jnp.float32)

    def __call__(self, last: jax.Array, source: jax.Array, target: jax.Array) -> jax.Array:
        """Returns the tokens [B, S, D] of every transition.

        Args:
            last: The token [B, D] from before the first transition. With several, [B, M, D], the
                result is [B, S, M, D].
            source: The map that each transition starts from, [B, S, N, D].
            target: The map that each transition ends at, [B, S, N, D].
        """
        pairs = stored(self.pair(source, target).swapaxes(0, 1))
        return self.scan(last, self._memory(pairs, paired=lambda x: x))

    def pair(self, source: jax.Array, target: jax.Array) -> jax.Array:
        """Returns the patches [B, S, 2N, D] that the queries attend to."""
        return jnp.concatenate([self.map_norm(source), self.map_norm(target)], axis=2)

    def consecutive(self, last: jax.Array, maps: jax.Array) -> jax.Array:
        """Returns `self(last, maps[:, :-1], maps[:, 1:])`, projecting each frame only once."""
        frames = stored(self.map_norm(maps).swapaxes(0, 1))
        return self.scan(last, self._memory(frames, lambda x: jnp.concatenate([x[:-1], x[1:]], 2)))

    def scan(self, last: jax.Array, memory: Memory) -> jax.Array:
        """Runs `transition` on each of the S pairs in order, and returns every pair's tokens."""
        shape, last = last.shape, last if last.ndim == 3 else last[:, None]
        if self.is_initializing():
            self.transition(last, jax.tree.map(lambda x: x[0], memory))
        alone, variables = self.unbind()

        def step(variables: Any, last: jax.Array, memory: Memory) -> Any:
            return alone.apply(variables, last, memory, method=Extractor.transition)

        tokens = scan(step, self.unroll, variables, last, memory)
        return tokens.reshape(len(tokens), *shape).swapaxes(0, 1)

    def transition(self, last: jax.Array, memory: Memory) -> jax.Array:
        """Returns the tokens [B, M, D] of one pair of maps, given those of the pair before."""
        registers = jnp.broadcast_to(self.registers, (len(last), *self.registers.shape))
        x = jnp.concatenate([last, registers], axis=1)
        # Nothing reads the registers after the last block's self-attention. A lone query's products
        # would be no matmuls, and would make the keys again.
        kept = max(last.shape[1], 2)
        for block, keys in zip(self.blocks, memory.keys, strict=True):
            x = block(x, keys, memory.patches, kept if block is self.blocks[-1] else None)
        return self.out_norm(x[:, : last.shape[1]])

    def _memory(self, patches: jax.Array, paired: Callable[[jax.Array], jax.Array]) -> Memory:
        """Makes every block's keys. `paired` turns arrays like `patches` into [S, B, 2N, ...]."""
        size = self.width // self.heads
        keys = [block.cross_attention.k(patches, apart=True) for block in self.blocks]
        keys = [paired(k.reshape(*k.shape[:-1], self.heads, size)) for k in keys]
        place, time = rope.angles_3d(self.grid, size // 2)
        angles = np.concatenate([place, place + time])
        return Memory([rope.rotate(k, angles).swapaxes(-2, -3) for k in keys], paired(patches))
