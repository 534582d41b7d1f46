"""Functions that compute in float32, but keep only arrays of the activations' type for a gradient.

Automatic differentiation would keep several float32 intermediates of each, which would be most of
a training step's memory.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from sdm_jax.layers.matmul import unfused_on_a_cpu

EPSILON = 1e-6  # It is added to a variance.


def add_bias(x: jax.Array, bias: jax.Array) -> jax.Array:
    """Returns x + bias in float32, so that the bias's gradient is summed in float32 too."""
    return x.astype(jnp.float32) + (_in_every_row(bias, x.shape) if bias.ndim == 1 else bias)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _in_every_row(bias: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.broadcast_to(bias, shape)


_in_every_row.defvjp(
    lambda bias, shape: (_in_every_row(bias, shape), None),
    lambda shape, _, gradient: (_sum_of_rows(gradient),),
)


def _sum_of_rows(x: jax.Array) -> jax.Array:
    """Sums [..., D] to float32 [D]. On a CPU, a sum over several axes takes ten times as long."""
    return unfused_on_a_cpu(x.reshape(-1, x.shape[-1])).sum(axis=0, dtype=jnp.float32)


def _gelu(x: jax.Array, bias: jax.Array) -> jax.Array:
    """Returns the exact GELU of x + bias. Flax's goes through erfc, which is far slower."""
    wide = add_bias(x, bias)
    return (wide * (0.5 + 0.5 * jax.lax.erf(wide * 0.5**0.5))).astype(x.dtype)


gelu = jax.custom_vjp(_gelu)
gelu.defvjp(
    lambda x, bias: (_gelu(x, bias), (x, bias)),
    lambda kept, gradient: jax.vjp(_gelu, _afresh(kept[0]), kept[1])[1](gradient),
)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def softmax_parts(logits: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    """Returns a softmax's numerators [..., L] in `dtype`, and its denominator, float32 [..., 1].

    Both share an arbitrary factor, which has no gradient, so only their ratio has a meaning.
    """
    weights = jnp.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights.astype(dtype), weights.sum(axis=-1, keepdims=True)


@softmax_parts.defjvp
def _softmax_parts_jvp(
    dtype: DTypeLike, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]:
    weights, total = softmax_parts(*primals, dtype)
    change = tangents[0].astype(dtype) * weights
    return (weights, total), (change, change.sum(axis=-1, keepdims=True, dtype=jnp.float32))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def softmax(logits: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Returns the softmax of float32 logits [..., L] in `dtype`."""
    return jax.nn.softmax(logits).astype(dtype)


def _softmax_backward(dtype: DTypeLike, weights: jax.Array, gradient: jax.Array) -> Any:
    weighted = weights.astype(jnp.float32) * gradient
    return (weighted - weights * weighted.sum(axis=-1, keepdims=True),)


softmax.defvjp(lambda *arguments: (softmax(*arguments),) * 2, _softmax_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def layer_norm(x: jax.Array, scale: jax.Array, bias: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Gives the last axis a mean of 0 and a variance of 1, and then a scale and a bias [D]."""
    return (_standardised(x)[0] * scale + bias).astype(dtype)


def _layer_norm_forward(x: jax.Array, scale: jax.Array, bias: jax.Array, dtype: DTypeLike) -> Any:
    # Only the scale's gradient needs the moments kept, since its sum runs across the rows. The pass
    # that makes x can take them in this form.
    mean, squares = _mean(x), _mean(jnp.square(x.astype(jnp.float32)))
    gain = jax.lax.rsqrt(jnp.maximum(squares - jnp.square(mean), 0) + EPSILON)
    return layer_norm(_afresh(x), scale, bias, dtype), (x, scale, mean, gain)


def _layer_norm_backward(dtype: DTypeLike, kept: Any, gradient: jax.Array) -> Any:
    x, scale, mean, gain = kept
    x, gradient = _afresh((x, gradient))
    of_scale, of_bias = _sum_of_rows(gradient * (x - mean) * gain), _sum_of_rows(gradient)
    return _standardise_backward(x, gradient * scale), of_scale, of_bias


def _standardise_backward(x: jax.Array, gradient: jax.Array) -> jax.Array:
    standard, gain = _standardised(x)
    across = gradient - _mean(gradient) - standard * _mean(gradient * standard)
    return (across * gain).astype(x.dtype)


layer_norm.defvjp(_layer_norm_forward, _layer_norm_backward)


@jax.custom_vjp
def standardise(x: jax.Array) -> jax.Array:
    """Returns `layer_norm` without its scale and bias, in the type of x."""
    return _standardised(x)[0].astype(x.dtype)


standardise.defvjp(
    lambda x: (standardise(x), x),
    lambda x, gradient: (_standardise_backward(_afresh(x), gradient),),
)


def _standardised(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns (x - mean) / deviation, and 1 / deviation [..., 1], both in float32."""
    centred = x - _mean(x)
    gain = jax.lax.rsqrt(_mean(jnp.square(centred)) + EPSILON)
    return centred * gain, gain


def _afresh(x: Any) -> Any:
    """Returns x, but XLA cannot reuse, and so keep, what the forward pass computed from it."""
    return jax.lax.optimization_barrier(x)


def _mean(x: jax.Array) -> jax.Array:
    return x.mean(axis=-1, keepdims=True, dtype=jnp.float32)
