import jax
import jax.numpy as jnp
import numpy as np

from sdm_jax.layers.transformer import SelfAttention

# What a program gets if it has used JAX before it imports the package.
UNGUARDED = dict(xla_cpu_experimental_ynn_fusion_type="LIBRARY_FUSION_TYPE_REDUCE")


def test_compiled_attention_over_the_few_tokens_of_one_clip_agrees_with_jax():
    layer, heads = SelfAttention(12, jnp.float32), (1, 5, 12, 64)
    x = np.random.default_rng(0).normal(size=(1, 5, 768)).astype(np.float32)
    params = jax.jit(layer.init)(jax.random.key(0), x)["params"]  # The biases start at zero.
    q, k, v = ((x @ params[name]["kernel"]).reshape(heads) for name in "qkv")
    expected = jax.nn.dot_product_attention(q, k, v).reshape(x.shape) @ params["out"]["kernel"]
    found = jax.jit(layer.apply, compiler_options=UNGUARDED)({"params": params}, x)
    np.testing.assert_allclose(found, expected, atol=1e-4)
