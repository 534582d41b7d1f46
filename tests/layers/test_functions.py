import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sdm_jax.layers import functions


def softmax(x):
    weights, total = functions.softmax_parts(x, x.dtype)
    return weights / total


SCALE, BIAS = np.random.default_rng(1).standard_normal((2, 24), np.float32)
PAIRS = dict(
    gelu=(lambda x, _, b: functions.gelu(x, b), lambda x, _, b: nn.gelu(x + b, approximate=False)),
    softmax_parts=(lambda x, *_: softmax(x), lambda x, *_: nn.softmax(x)),
    softmax=(lambda x, *_: functions.softmax(x, x.dtype), lambda x, *_: nn.softmax(x)),
    standardise=(
        lambda x, *_: functions.standardise(x),
        lambda x, *_: nn.LayerNorm(1e-6, None, None, False, False).apply({}, x),
    ),
    layer_norm=(
        lambda *a: functions.layer_norm(*a, jnp.float32),
        lambda x, s, b: nn.LayerNorm(1e-6).apply(dict(params=dict(scale=s, bias=b)), x),
    ),
)


@pytest.mark.parametrize("name", PAIRS)
def test_values_and_gradients_are_those_of_flax(name):
    x, direction = 3 * np.random.default_rng(0).standard_normal((2, 5, 24), np.float32)

    def everything(function):
        value, pull = jax.vjp(function, x + 1, SCALE, BIAS)
        return jnp.vstack([value, *pull(direction)])

    ours, theirs = (jax.jit(everything, static_argnums=0)(f) for f in PAIRS[name])
    np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: functions.gelu(x, jnp.zeros(256)),
        functions.standardise,
        lambda x: functions.layer_norm(x, jnp.ones(256), jnp.zeros(256), x.dtype),
        lambda x: functions.softmax(x.astype(jnp.float32), x.dtype),
        lambda x: functions.softmax_parts(x.astype(jnp.float32), x.dtype),
    ],
)
def test_the_gradient_keeps_one_bfloat16_array(function):
    x = jax.ShapeDtypeStruct((64, 256), jnp.bfloat16)
    kept = jax.tree.leaves(jax.eval_shape(lambda x: jax.vjp(function, x)[1], x))
    assert [y.dtype for y in kept if y.size == x.size] == [jnp.bfloat16]


def test_a_biass_gradient_sums_all_rows_in_float32():
    x = jnp.ones((3, 7, 49, 2), jnp.bfloat16)  # bfloat16 cannot hold 1,029.
    gradient = jax.grad(lambda b: functions.add_bias(x, b).astype(x.dtype).sum())(jnp.zeros(2))
    assert gradient.tolist() == [1029, 1029]
