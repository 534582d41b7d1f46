import functools

import jax
import numpy as np
import pytest

from sdm_jax.sdm.loss import Objective
from sdm_jax.sdm.model import SDM, init_params
from sdm_jax.training.step import op_by_op

TINY = SDM(
    channels=12,
    width=16,
    heads=2,
    extractor_depth=1,
    predictor_depth=1,
    dtype="float32",
    grid=(2, 2),
)
FEATURES = np.random.default_rng(0).normal(size=(4, 6, 4, 12)).astype(np.float32)
LABELS = np.array([0, 0, 1, 2])


@pytest.fixture(scope="module")
def params():
    return op_by_op(functools.partial(init_params, TINY), jax.random.key(0))


def test_the_papers_size_has_123_million_float32_weights():
    shapes = jax.eval_shape(functools.partial(init_params, SDM(9216)), jax.random.key(0))
    literal = 128_191_488
    # Each of 4 predictor blocks loses a query, a key and the norm before the query.
    dead = 4 * (2 * (768 * 768 + 768) + 2 * 768)
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == literal - dead
    assert {leaf.dtype for leaf in jax.tree.leaves(shapes)} == {np.dtype("float32")}


def test_passing_the_last_tokens_back_in_continues_a_video(params):
    run = jax.jit(lambda features, last: TINY.apply({"params": params}, features, last).tokens)
    whole, start = run(FEATURES, None), run(FEATURES[:, :3], None)
    rest = run(FEATURES[:, 2:], jax.tree.map(lambda x: x[:, -1], start))
    for name in whole._fields:
        joined = np.concatenate([getattr(start, name), getattr(rest, name)], axis=1)
        np.testing.assert_allclose(joined, getattr(whole, name), atol=1e-5)


def test_bfloat16_is_close_to_float32_and_keeps_loss_and_gradients_in_float32(params):
    def run(model):
        loss = jax.value_and_grad(lambda p: Objective().loss(model, p, FEATURES, LABELS))
        value, grads = jax.jit(loss)(params)
        assert {x.dtype for x in jax.tree.leaves((value, grads))} == {np.dtype("float32")}
        return value, np.concatenate([np.ravel(np.asarray(x)) for x in jax.tree.leaves(grads)])

    (exact, exact_grads), (rough, rough_grads) = run(TINY), run(TINY.clone(dtype="bfloat16"))
    assert 0 < abs(rough - exact) < 0.02 * exact
    assert np.linalg.norm(rough_grads - exact_grads) < 0.1 * np.linalg.norm(exact_grads)
