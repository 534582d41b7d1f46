"""A matmul that uses a CPU's bfloat16 instructions, in the forward and the backward pass.

XLA uses them only for a float32 result from matrices that are stored row by row. It widens any
other bfloat16 product to float32 first, which runs at less than half the speed. Accelerators, and
float32 inputs, get the plain product.
"""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def matmul(a: jax.Array, b: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """Multiplies `a` [..., M, K] by `b` [..., K, N], giving [..., M, N].

    Both must have the same dtype and leading axes. The result has `dtype`, or by default theirs.
    """
    if a.dtype != jnp.bfloat16:
        return jnp.matmul(a, b, preferred_element_type=dtype)
    return _matmul(a, b, dtype or a.dtype)


def _product(a: jax.Array, b: jax.Array, dtype: DTypeLike) -> jax.Array:
    def cpu(a: jax.Array, b: jax.Array) -> jax.Array:
        product = jnp.matmul(_row_major(a), _row_major(b), preferred_element_type=jnp.float32)
        return _row_major(product).astype(dtype)

    plain = functools.partial(jnp.matmul, preferred_element_type=dtype)
    return jax.lax.platform_dependent(a, b, cpu=cpu, default=plain)


def _backward(
    dtype: DTypeLike, inputs: tuple[jax.Array, jax.Array], gradient: jax.Array
) -> tuple[jax.Array, jax.Array]:
    a, b = inputs
    gradient = gradient.astype(a.dtype)
    # Each gradient can be computed in two ways. Take the one that transposes fewer elements.
    if b.size <= gradient.size + a.size:
        grad_a = _product(gradient, b.mT, a.dtype)
    else:
        grad_a = _product(b, gradient.mT, a.dtype).mT
    if a.size <= gradient.size + b.size:
        return grad_a, _product(a.mT, gradient, b.dtype)
    return grad_a, _product(gradient.mT, a, b.dtype).mT


def _row_major(x: jax.Array) -> jax.Array:
    """Returns `x` unchanged, but stored row by row.

    This keeps XLA from folding a transpose into a product, which it may then be unable to run.
    """
    return jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)


_matmul = jax.custom_vjp(_product, nondiff_argnums=(2,))
_matmul.defvjp(lambda a, b, dtype: (_product(a, b, dtype), (a, b)), _backward)
