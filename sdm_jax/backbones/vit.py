"""A Vision Transformer that returns the outputs of chosen blocks.

Axes: T frames, H and W pixels, N patches, L tokens (CLS, registers, patches), D width,
P rotated pairs in a head, and C = D times the number of chosen blocks.
"""

import functools
from typing import Any, NamedTuple

import chex
import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sdm_jax.layers.matmul import matmul
from sdm_jax.layers.rope import rotate
from sdm_jax.layers.transformer import Affine, Dense, attend, shifted

DTYPES = ("float32", "bfloat16")  # for a backbone's matmuls

# The fast variance cancels badly on the few tokens of very high norm that large ViTs grow.
LayerNorm = functools.partial(nn.LayerNorm, use_fast_variance=False)


def _standardised(x: jax.Array, epsilon: float, dtype: DTypeLike) -> Any:
    return LayerNorm(epsilon, dtype, use_bias=False, use_scale=False, parent=None).apply({}, x)


class Stream(NamedTuple):
    """The tokens between two blocks, rounded to the matmuls' type, and what that rounding lost.

    Norms read only the first. Updates add to both, which in bfloat16 keeps 16 bits of each token.
    """

    rounded: jax.Array
    lost: jax.Array | float = 0.0

    @classmethod
    def of(cls, x: jax.Array, dtype: DTypeLike) -> "Stream":
        if x.dtype == dtype:
            return cls(x)
        # XLA may skip a cast there and back, but not this.
        rounded = jax.lax.reduce_precision(x, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
        # Without the barrier, each reader would add up the last updates again.
        return jax.lax.optimization_barrier(cls(rounded.astype(dtype), (x - rounded).astype(dtype)))


class Block(nn.Module):
    """A pre-norm transformer block: self-attention, then an MLP."""

    heads: int
    mlp_width: int
    swiglu: bool
    tanh_gelu: bool
    norm_eps: float
    dtype: DTypeLike
    flash: bool

    @nn.compact
    def __call__(self, stream: Stream, angles: np.ndarray | None) -> Stream:
        """Updates the tokens [..., L, D]. `angles` [L, P] are RoPE's, or None without RoPE."""
        width = stream.rounded.shape[-1]
        dense = functools.partial(Dense, dtype=self.dtype)
        x = stream.rounded + self._attention(stream.rounded, angles)

        y = LayerNorm(self.norm_eps, self.dtype, name="mlp_norm")(x)
        if self.swiglu:
            gate, y = jnp.split(dense(2 * self.mlp_width, name="mlp_in")(y), 2, axis=-1)
            y *= nn.silu(gate)
        else:
            y = dense(self.mlp_width, name="mlp_in")(y, gelu=not self.tanh_gelu)
            y = nn.gelu(y, approximate=True) if self.tanh_gelu else y
        return Stream.of(x + stream.lost + dense(width, name="mlp_out")(y), self.dtype)

    def _attention(self, x: jax.Array, angles: np.ndarray | None) -> jax.Array:
        """Returns the attention's float32 update, in as few passes over the tokens as possible.

        The norm's scale and bias move into the projection, whose input is then the feature that
        the block before has output. The values' bias moves past attention, whose weights sum to 1.
        """
        length, width = x.shape[-2:]
        affine = Affine(name="attention_norm")(width)
        kernel, bias = Dense(3 * width, self.dtype, name="qkv").weights(width, affine)
        out_kernel, out_bias = Dense(width, self.dtype, name="attention_out").weights(width)
        q_bias, k_bias, v_bias = jnp.split(bias, 3)
        rows = _standardised(x, self.norm_eps, self.dtype).reshape(-1, width)
        q, k, v = (matmul(rows, part, apart=True) for part in jnp.split(kernel, 3, axis=1))

        def by_head(y: jax.Array) -> jax.Array:
            return y.astype(self.dtype).reshape(-1, length, self.heads, width // self.heads)

        if angles is None:  # The keys' bias then adds the same to all of a query's logits.
            q, k = by_head(q + q_bias), by_head(k)
        else:
            q, k = rotate(by_head(q + q_bias), angles), rotate(by_head(k + k_bias), angles)
        y = attend(q, k, by_head(v), self.flash).reshape(-1, width)
        return matmul(y, out_kernel).reshape(x.shape) + shifted(out_bias, v_bias, out_kernel)


class ViT(nn.Module):
    """A ViT whose output is the chosen blocks' outputs, each normalised, side by side.

    It holds and runs only the blocks up to the last chosen one.
    """

    blocks: tuple[int, ...]  # the indices of the chosen blocks, in ascending order
    width: int
    heads: int
    mlp_width: int
    patch_size: int
    grid: int  # the side of the learned table of positions; 0 if there is none
    registers: int = 0
    antialias: bool = False  # It applies when that table is resized to the frames' patch grid.
    swiglu: bool = False
    norm_eps: float = 1e-6
    pixel_mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # ImageNet's
    pixel_std: tuple[float, ...] = (0.229, 0.224, 0.225)
    cls_token: bool = True  # Without one, the mean of the patch tokens stands in for it.
    tanh_gelu: bool = False
    rope_base: float = 0.0  # 0 for no RoPE
    dtype: DTypeLike = jnp.float32  # for matmuls and outputs; sums are in float32
    flash: bool = False  # whether to use cuDNN's attention

    def __call__(self, frames: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Maps frames uint8 [T, H, W, 3] to patch tokens [T, N, C] and CLS tokens [T, C]."""
        chex.assert_shape(frames, (None, None, None, 3))
        patches, cls = zip(*self.pieces(frames), strict=True)
        return jnp.dstack(patches), jnp.hstack(cls)

    @nn.compact
    def pieces(self, frames: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
        """Returns the parts of `__call__`'s result, for frames [..., H, W, 3].

        Each chosen block has its patch tokens and its CLS token.
        """
        chex.assert_type(frames, jnp.uint8)
        axes, frames = frames.shape[:-3], frames.reshape(-1, *frames.shape[-3:])
        rows, columns = (side // self.patch_size for side in frames.shape[1:3])
        x = self._embed(frames, rows, columns)
        stream = Stream(x.reshape(*axes, *x.shape[1:]))
        angles = self._angles(rows, columns) if self.rope_base else None
        options = (self.heads, self.mlp_width, self.swiglu, self.tanh_gelu, self.norm_eps)
        pieces = []
        for i in range(self.blocks[-1] + 1):
            stream = Block(*options, self.dtype, self.flash, name=f"block{i}")(stream, angles)
            if i in self.blocks:
                # The raw outputs differ thirty-fold in scale, so a loss would see only late ones.
                tokens = _standardised(stream.rounded, 1e-6, self.dtype)
                patches = tokens[..., self._prefix_length :, :]
                pieces.append((patches, tokens[..., 0, :] if self.cls_token else patches.mean(-2)))
        return pieces

    @property
    def channels(self) -> int:
        return len(self.blocks) * self.width + self.extra_channels

    @property
    def extra_channels(self) -> int:
        """The number of channels that a subclass appends, which a projection leaves as they are."""
        return 0

    @property
    def _prefix_length(self) -> int:
        return self.cls_token + self.registers

    def _embed(self, frames: jax.Array, rows: int, columns: int) -> jax.Array:
        """Embeds frames uint8 [T, H, W, 3] as tokens float32 [T, L, D]."""
        init, count, size = nn.initializers.normal(0.02), len(frames), self.patch_size
        pixels = (frames / 255 - jnp.array(self.pixel_mean)) / jnp.array(self.pixel_std)
        patches = einops.rearrange(pixels, "t (h y) (w x) c -> (t h w) (y x c)", y=size, x=size)
        x = Dense(self.width, dtype=self.dtype, name="patches")(patches)
        x = x.reshape(count, -1, self.width).astype(jnp.float32)
        if self.grid:
            table = self.param("positions", init, (self.grid, self.grid, self.width))
            shape = (rows, columns, self.width)
            table = jax.image.resize(table, shape, "cubic-pytorch", antialias=self.antialias)
            x += table.reshape(-1, self.width)
        if self._prefix_length:
            # The prefix is CLS and then the registers. Any position embedding of theirs is
            # constant, so it is already included.
            prefix = self.param("prefix", init, (self._prefix_length, self.width))
            x = jnp.concatenate([einops.repeat(prefix, "l d -> t l d", t=count), x], axis=1)
        return x

    def _angles(self, rows: int, columns: int) -> np.ndarray:
        """Returns RoPE's angles [L, P] as in DINOv3.

        A frame spans -1 to 1 at any size, and only the patch tokens are rotated.
        """
        centres = (np.indices((rows, columns)).reshape(2, -1).T + 0.5) / (rows, columns) * 2 - 1
        exponents = np.linspace(0, 1, self.width // self.heads // 4, endpoint=False)
        angles = 2 * np.pi * centres[:, :, None] / self.rope_base**exponents
        return np.pad(angles.reshape(rows * columns, -1), [(self._prefix_length, 0), (0, 0)])


def param_shapes(vit: ViT) -> chex.ArrayTree:
    """Returns the tree of parameters that `vit` needs, as shapes and dtypes."""
    frames = jax.ShapeDtypeStruct((1, vit.patch_size, vit.patch_size, 3), jnp.uint8)
    init = jax.jit(ViT.init, static_argnums=0)  # Each architecture is traced once.
    return jax.eval_shape(lambda: init(vit, jax.random.key(0), frames))["params"]
