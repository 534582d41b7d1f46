"""Transformer layers. Axes: L tokens, D width, H heads, d head size, P = d / 2 rotated pairs."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sdm_jax.layers import rope
from sdm_jax.layers.deferred import deferred
from sdm_jax.layers.functions import add_bias, gelu, layer_norm, softmax_parts
from sdm_jax.layers.matmul import matmul, stored, unfused_on_a_cpu

TOKEN_INIT = nn.initializers.normal(0.02)
FEW_TOKENS = 8  # With so few, launching a kernel costs more than running it.

Pair = tuple[jax.Array, jax.Array]


def has_flash(device: Any, module: Any) -> bool:
    """Returns whether a module with a `dtype`, a `width` and `heads` can use cuDNN attention.

    cuDNN needs Ampere or later, 16-bit floats, and a head size that is a multiple of 8 up to 128.
    """
    return (
        device.device_kind.startswith(("NVIDIA", "Tesla"))
        and float(device.compute_capability) >= 8
        and jnp.dtype(module.dtype) == jnp.bfloat16
        and module.width // module.heads in range(8, 129, 8)
    )


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, flash: bool, visible: jax.Array | None = None
) -> jax.Array:
    """Computes softmax attention, and returns [B, L, H, d].

    Args:
        q: The queries, [B, L, H, d].
        k: The keys, [B, L, H, d].
        v: The values, [B, L, H, d].
        flash: Whether to use cuDNN's kernel, which runs on NVIDIA GPUs only.
        visible: A mask bool [B, 1, L, L], indexed by query and then key. Every query must see at
            least one key.
    """
    if flash:
        return jax.nn.dot_product_attention(q, k, v, mask=visible, implementation="cudnn")
    if q.shape[1] <= FEW_TOKENS and visible is None:  # XLA fuses these products, unlike matmuls.
        # For one clip on a CPU, jaxlib 0.10.2 would fuse the split into heads too, and sum wrongly.
        q, k, v = unfused_on_a_cpu((q, k, v))
        logits = (q[:, :, None].astype(jnp.float32) * k[:, None]).sum(axis=-1, keepdims=True)
        weights = nn.softmax(logits * q.shape[-1] ** -0.5, axis=2)  # [B, L, L, H, 1]
        return (weights * v[:, None]).sum(axis=2).astype(v.dtype)
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    logits = matmul(q * q.shape[-1] ** -0.5, k.mT, jnp.float32)
    logits = logits if visible is None else jnp.where(visible, logits, -jnp.inf)
    weights, total = softmax_parts(logits, v.dtype)
    # The softmax's division comes last, where there are d numbers for each query and not L.
    return (matmul(weights, v, jnp.float32) / total).astype(v.dtype).swapaxes(1, 2)


class LayerNorm(nn.Module):
    """Flax's LayerNorm with an output in `dtype`, which keeps less for its gradient."""

    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return stored(
            deferred(lambda x, w: layer_norm(x, *w, self.dtype), stored(x), (scale, bias))
        )


class Affine(nn.Module):
    """A LayerNorm's scale and bias, for the next `Dense` layer to fold into its own weights.

    That is the same function, but their gradients then take no pass over the tokens.
    """

    @nn.compact
    def __call__(self, width: int) -> Pair:
        scale = self.param("scale", nn.initializers.ones, (width,))
        return scale, self.param("bias", nn.initializers.zeros, (width,))


class Dense(nn.Module):
    """A linear layer with float32 parameters, whose matmul and output are in `dtype`."""

    features: int
    dtype: DTypeLike
    gain: float = 1.0  # It multiplies the variance of the initial weights.

    def __call__(
        self,
        x: jax.Array,
        affine: Pair | None = None,
        gelu: bool = False,
        apart: bool = False,
    ) -> jax.Array:
        """Maps the last axis, of any size, to `features` channels, and then applies any GELU."""
        kernel, bias = self.weights(x.shape[-1], affine)
        return _biased(_by_rows(x.astype(self.dtype), kernel, apart), bias, gelu)

    @nn.compact
    def weights(self, inputs: int, affine: Pair | None = None) -> Pair:
        """Returns the kernel [inputs, features] and the bias, with any `Affine` before them."""
        init = nn.initializers.variance_scaling(self.gain, "fan_in", "truncated_normal")
        kernel = self.param("kernel", init, (inputs, self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        if affine is None:
            return kernel, bias
        return affine[0][:, None] * kernel, shifted(bias, affine[1], kernel)


def shifted(bias: jax.Array, shift: jax.Array, kernel: jax.Array) -> jax.Array:
    """Returns the bias of a layer whose input lacks the constant `shift`: bias + shift @ kernel."""
    return bias + (shift[:, None] * kernel).sum(axis=0)


def _by_rows(x: jax.Array, kernel: jax.Array, apart: bool = False) -> jax.Array:
    def layer(x: jax.Array, kernel: jax.Array) -> jax.Array:
        # XLA's CPU weight gradients are slower with more than two axes.
        y = matmul(x.reshape(-1, len(kernel)), kernel, apart=apart)
        return y.reshape(*x.shape[:-1], kernel.shape[1])

    return deferred(layer, x, kernel)


def _biased(y: jax.Array, bias: jax.Array, with_gelu: bool = False) -> jax.Array:
    return deferred(gelu if with_gelu else lambda y, b: add_bias(y, b).astype(y.dtype), y, bias)


class Mlp(nn.Module):
    """Two linear layers with an exact GELU between them."""

    hidden: int
    width: int
    dtype: DTypeLike
    gain: float = 1.0  # It multiplies the variance of the second layer's initial weights.

    @nn.compact
    def __call__(self, *parts: jax.Array, affine: Pair | None = None) -> jax.Array:
        """Maps the last axis, of any size, to `width` channels, after any `Affine`.

        An input that is too wide to copy can come in several parts along its axis 1.
        """
        first = Dense(self.hidden, dtype=self.dtype, name="fc1")
        x = jnp.hstack([first(part, affine, gelu=True) for part in parts])
        return Dense(self.width, self.dtype, self.gain, name="fc2")(x)


class SelfAttention(nn.Module):
    """Multi-head self-attention, with optional rotary position embeddings."""

    heads: int
    dtype: DTypeLike
    flash: bool = False

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        angles: np.ndarray | None = None,
        affine: Pair | None = None,
        plus: jax.Array | None = None,
    ) -> jax.Array:
        """Maps tokens [..., L, D] to their update [..., L, D].

        Args:
            x: The tokens.
            angles: The angles [L, P] by which queries and keys are rotated.
            affine: The `Affine` that the tokens go through first.
            plus: An update [..., 1, D] that joins the bias, so one sum gives both gradients.
        """
        length, width = x.shape[-2:]
        dense = functools.partial(Dense, width, dtype=self.dtype)
        x, layers = x.astype(self.dtype), [dense(name=name) for name in "qkv"]
        kernels, biases = zip(*(layer.weights(width, affine) for layer in layers), strict=True)
        out_kernel, out_bias = dense(name="out").weights(width)
        if length <= FEW_TOKENS:
            joined = _biased(_by_rows(x, jnp.hstack(kernels)), jnp.hstack(biases))
            q, k, v = jnp.split(joined, 3, axis=-1)
        else:  # The weights of attention sum to 1, so the values' bias can skip a pass over them.
            q, k, v = (_by_rows(x, kernel, apart=True) for kernel in kernels)
            q, k = _biased(q, biases[0]), _biased(k, biases[1])
            out_bias = shifted(out_bias, biases[2], out_kernel)
        q, k, v = (y.reshape(-1, length, self.heads, width // self.heads) for y in (q, k, v))
        if angles is not None:
            q, k = rope.rotate(q, angles), rope.rotate(k, angles)
        if plus is not None:  # Without the barrier, XLA would make two sums of that one.
            out_bias = jax.lax.optimization_barrier(out_bias + plus)
        y = attend(q, k, v, self.flash).reshape(x.shape)
        return _biased(_by_rows(y, out_kernel), out_bias)
