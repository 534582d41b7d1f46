"""A bfloat16 matmul that sums in float32, and gives float32 weights a float32 gradient.

XLA uses a CPU's bfloat16 instructions only for matrices that are stored row by row and, in older
versions, only for a float32 result. It widens any other bfloat16 product first, which then runs at
a quarter of the speed. On a CPU without those instructions, its float32 product is half as fast
again as its bfloat16 one.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike

FAST_BFLOAT16_RESULTS = jax.__version_info__ >= (0, 12, 2)  # the first version that we checked
_CPU = Path("/proc/cpuinfo")
LACKS_BFLOAT16 = _CPU.exists() and "bf16" not in _CPU.read_text()  # on x86 and on Arm


def matmul(
    a: jax.Array, b: jax.Array, dtype: DTypeLike | None = None, apart: bool = False
) -> jax.Array:
    """Multiplies `a` [..., M, K] by `b` [..., K, N], giving [..., M, N].

    Both must have the same leading axes. `b` is rounded to the type of `a`, but its gradient is
    not. The result has `dtype`, or by default the type of `a`.

    For a GPU, XLA joins the products of one `a`, and then copies each one's part out of the result.
    With `apart`, it joins only their gradients.
    """
    if a.dtype != jnp.bfloat16:
        return jnp.matmul(a, b.astype(a.dtype), preferred_element_type=dtype)
    return _matmul(a, b, dtype or a.dtype, b.dtype, apart)


@jax.custom_jvp
def stored(x: jax.Array) -> jax.Array:
    """Returns `x`. In training, it and its gradient are laid out row by row.

    XLA may otherwise lay them out in the order of a later transpose. That costs a GPU further
    transposes, and costs a CPU its vector instructions in bfloat16.
    """
    return x


@stored.defjvp
def _stored_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    on_a_cpu = _row_major if primals[0].dtype == jnp.bfloat16 else lambda x: x
    pin = functools.partial(
        jax.lax.platform_dependent, cpu=on_a_cpu, cuda=_row_major, default=lambda x: x
    )
    return pin(*primals), pin(*tangents)


def unfused_on_a_cpu(x: Any) -> Any:
    """Returns `x`. For a CPU, XLA computes it whole before anything that uses it."""
    return jax.lax.platform_dependent(x, cpu=jax.lax.optimization_barrier, default=lambda x: x)


def _row_major(x: jax.Array) -> jax.Array:
    """Keeps XLA from folding a transpose of `x` into a product, which it may be unable to run."""
    return with_layout_constraint(x, Layout(major_to_minor=tuple(range(x.ndim))))


def _exportable_row_major(x: jax.Array) -> jax.Array:
    """Does the same for inference. It may cost a copy, but `jax.export` accepts it."""
    flat = x.reshape(-1, x.shape[-1]) if x.ndim > 2 else x.ravel()  # Whole rows copy faster.
    return jax.lax.optimization_barrier(flat).reshape(x.shape)


def _product(a: jax.Array, b: jax.Array, dtype: DTypeLike, pin: Callable = _row_major) -> jax.Array:
    def cpu(a: jax.Array, b: jax.Array) -> jax.Array:
        if LACKS_BFLOAT16:
            wide = jax.lax.optimization_barrier((a.astype(jnp.float32), b.astype(jnp.float32)))
            return jnp.matmul(*wide).astype(dtype)
        result = dtype if FAST_BFLOAT16_RESULTS else jnp.float32
        return pin(jnp.matmul(pin(a), pin(b), preferred_element_type=result)).astype(dtype)

    plain = functools.partial(jnp.matmul, preferred_element_type=dtype)
    return jax.lax.platform_dependent(a, b, cpu=cpu, default=plain)


def _operands(a: jax.Array, b: jax.Array, apart: bool) -> tuple[jax.Array, jax.Array]:
    rounded = a, b.astype(a.dtype)
    return jax.lax.optimization_barrier(rounded) if apart else rounded


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def _matmul(
    a: jax.Array, b: jax.Array, dtype: DTypeLike, b_dtype: DTypeLike, apart: bool
) -> jax.Array:
    return _product(*_operands(a, b, apart), dtype, _exportable_row_major)


def _forward(a: jax.Array, b: jax.Array, dtype: DTypeLike, b_dtype: DTypeLike, apart: bool) -> Any:
    return _product(*_operands(a, b, apart), dtype), _operands(a, b, apart=False)


def _backward(
    dtype: DTypeLike, b_dtype: DTypeLike, apart: bool, inputs: Any, gradient: jax.Array
) -> tuple[jax.Array, jax.Array]:
    a, b = inputs
    gradient = gradient.astype(a.dtype)
    # Each gradient can be computed in two ways. Take the one that transposes fewer elements.
    if b.size <= gradient.size + a.size:
        grad_a = _product(gradient, b.mT, a.dtype)
    else:
        grad_a = _product(b, gradient.mT, a.dtype).mT
    if a.size <= gradient.size + b.size:
        return grad_a, _product(a.mT, gradient, b_dtype)
    return grad_a, _product(gradient.mT, a, b_dtype).mT


_matmul.defvjp(_forward, _backward)
