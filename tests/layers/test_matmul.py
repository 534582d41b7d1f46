import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sdm_jax.layers.matmul import matmul


@pytest.mark.parametrize("leading", [(), (2, 3)])
@pytest.mark.parametrize("dtype", [None, jnp.float32])
def test_products_and_gradients_are_exact_but_for_one_rounding(leading, dtype):
    rng = np.random.default_rng(0)
    a, b, g = (
        jnp.asarray(rng.normal(size=leading + shape), jnp.bfloat16)
        for shape in [(40, 70), (70, 50), (40, 50)]
    )

    @jax.jit
    def run(a, b, g):
        y, backward = jax.vjp(lambda a, b: matmul(a, b, dtype), a, b)
        return y, *backward(g.astype(y.dtype))

    found = run(a, b, g)
    assert [x.dtype for x in found] == [dtype or jnp.bfloat16, jnp.bfloat16, jnp.bfloat16]
    a, b, g = (np.asarray(x, np.float64) for x in (a, b, g))
    for ours, exact in zip(found, [a @ b, g @ b.mT, a.mT @ g], strict=True):
        np.testing.assert_allclose(np.asarray(ours, np.float64), exact, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_only_a_cpu_takes_the_detour(platform):
    x = jax.ShapeDtypeStruct((8, 8), jnp.bfloat16)
    text = jax.jit(matmul).trace(x, x).lower(lowering_platforms=(platform,)).as_text()
    assert ("optimization_barrier" in text) == ("xf32" in text) == (platform == "cpu")
