"""The extractor: reads the change between two maps into motion tokens, one pair after another.

Axes are those of `sdm.py`, and: M motion tokens, Q queries (those and the registers), H heads,
d head size. Work on whole maps is done before the scan, which then handles only the Q queries.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from sdm_jax.layers import rope
from sdm_jax.layers.matmul import matmul
from sdm_jax.layers.transformer import TOKEN_INIT, Dense, Mlp, SelfAttention


class Memory(NamedTuple):
    """A map as one block attends to it."""

    keys: jax.Array  # [..., H, N, d], turned by their place and not by their time
    patches: jax.Array  # [..., N, D]


class HeadwiseDense(nn.Module):
    """A dense layer whose every head has an input of its own."""

    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """[B, H, Q, D] to [B, Q, D]."""
        clips, heads, queries, width = x.shape
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (width, width))
        bias = self.param("bias", nn.initializers.zeros, (width,))
        y = jnp.einsum("bhqc,chd->bqhd", x, kernel.astype(self.dtype).reshape(width, heads, -1))
        return y.reshape(clips, queries, width) + bias.astype(self.dtype)


class PairAttention(nn.Module):
    """Cross-attention with 3D RoPE to a source map at time 0 and a target map at time 1."""

    width: int
    heads: int
    dtype: DTypeLike

    def setup(self) -> None:
        self.q, self.k, self.out = (Dense(self.width, dtype=self.dtype) for _ in range(3))
        self.v = HeadwiseDense(self.dtype)

    def keys(self, patches: jax.Array) -> jax.Array:
        """[..., N, D] to [..., H, N, d]."""
        k = self._split(self.k(patches))
        place, _ = rope.angles_3d(patches.shape[-2], k.shape[-1] // 2)
        return rope.rotate(k, place).swapaxes(-2, -3)

    def __call__(self, x: jax.Array, source: Memory, target: Memory) -> jax.Array:
        """[B, Q, D] to [B, Q, D]."""
        q = self._split(self.q(x))
        patches, size = source.keys.shape[-2:]
        _, step = rope.angles_3d(patches, size // 2)
        # Turning a few queries back in time equals turning all of the target's keys forward.
        logits = [
            matmul(keys, jnp.moveaxis(q, 1, -1), jnp.float32).mT  # [B, H, Q, N]
            for q, keys in [(q, source.keys), (rope.rotate(q, -step), target.keys)]
        ]
        weights = nn.softmax(jnp.concatenate(logits, axis=-1) * size**-0.5).astype(self.dtype)
        # The weights sum to 1, so projecting their average equals averaging projected patches.
        on_source, on_target = jnp.split(jax.lax.collapse(weights, 1, 3), 2, axis=-1)
        average = matmul(on_source, source.patches) + matmul(on_target, target.patches)
        return self.out(self.v(average.reshape(*weights.shape[:-1], self.width)))

    def _split(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:-1], self.heads, self.width // self.heads)


class ExtractorBlock(nn.Module):
    width: int
    heads: int
    dtype: DTypeLike

    def setup(self) -> None:
        self.self_norm, self.cross_norm, self.mlp_norm = (nn.LayerNorm() for _ in range(3))
        self.self_attention = SelfAttention(self.heads, self.dtype)
        self.cross_attention = PairAttention(self.width, self.heads, self.dtype)
        self.mlp = Mlp(4 * self.width, self.width, self.dtype)

    def __call__(self, x: jax.Array, source: Memory, target: Memory) -> jax.Array:
        """float32 [B, Q, D] to the same."""
        x += self.self_attention(self.self_norm(x))
        x += self.cross_attention(self.cross_norm(x), source, target)
        return x + self.mlp(self.mlp_norm(x))


Prepared = tuple[list[jax.Array], jax.Array]  # every block's keys, and the patches they share


class Extractor(nn.Module):
    width: int
    depth: int
    heads: int
    register_count: int
    pair_mixing: bool
    dtype: DTypeLike
    unroll: int = 1

    def setup(self) -> None:
        self.registers = self.param("registers", TOKEN_INIT, (self.register_count, self.width))
        self.map_norm = nn.LayerNorm(dtype=self.dtype)
        if self.pair_mixing:
            self.pair_mlp = Mlp(2 * self.width, self.width, self.dtype)
            self.pair_norm = nn.LayerNorm(dtype=self.dtype)
        self.blocks = [
            ExtractorBlock(self.width, self.heads, self.dtype) for _ in range(self.depth)
        ]
        self.out_norm = nn.LayerNorm()

    def __call__(self, last: jax.Array, source: jax.Array, target: jax.Array) -> jax.Array:
        """Tokens [B, S, M, D] from the ones before them [B, M, D] and maps [B, S, N, D]."""
        a, b = self.map_norm(source), self.map_norm(target)
        if self.pair_mixing:
            b = self.pair_norm(self.pair_mlp(jnp.concatenate([a, 2 * (b - a)], axis=-1)))
        return self.scan(last, self._prepare(a), self._prepare(b))

    def consecutive(self, last: jax.Array, maps: jax.Array) -> jax.Array:
        """`self(last, maps[:, :-1], maps[:, 1:])`, with each frame's keys made only once."""
        if self.pair_mixing:  # then a frame's keys differ between its two roles
            return self(last, maps[:, :-1], maps[:, 1:])
        prepared = self._prepare(self.map_norm(maps))
        source = jax.tree.map(lambda x: x[:, :-1], prepared)
        target = jax.tree.map(lambda x: x[:, 1:], prepared)
        return self.scan(last, source, target)

    def scan(self, last: jax.Array, source: Prepared, target: Prepared) -> jax.Array:
        over_time = nn.scan(
            Extractor._transition,
            variable_broadcast="params",
            split_rngs={"params": False},
            in_axes=1,
            out_axes=1,
            unroll=self.unroll,
        )
        return over_time(self, last, source, target)[1]

    def _prepare(self, patches: jax.Array) -> Prepared:
        return [block.cross_attention.keys(patches) for block in self.blocks], patches

    def _transition(
        self, last: jax.Array, source: Prepared, target: Prepared
    ) -> tuple[jax.Array, jax.Array]:
        registers = jnp.broadcast_to(self.registers, (len(last), *self.registers.shape))
        x = jnp.concatenate([last, registers], axis=1)
        for i, block in enumerate(self.blocks):
            x = block(x, *(Memory(keys[i], patches) for keys, patches in (source, target)))
        tokens = self.out_norm(x[:, : last.shape[1]])
        return tokens, tokens
