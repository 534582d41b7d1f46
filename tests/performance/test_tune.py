import numpy as np
import pytest

from sdm_jax.performance.tune import compare

GRADIENTS = dict(
    large=dict(w=np.full(4, 100.0)), small=dict(w=np.full(4, 1e-3)), unused=np.zeros(2)
)


def changed(factor):
    return GRADIENTS | dict(small=dict(w=GRADIENTS["small"]["w"] * factor))


def test_an_error_in_a_part_with_small_gradients_is_found():
    assert compare((2.01, changed(1.02)), (2.0, GRADIENTS)) == dict(
        agrees=True,
        part="small",
        loss_error=pytest.approx(0.005),
        gradient_error=pytest.approx(0.02, rel=1e-3),
    )
    assert not compare((2.0, changed(1.1)), (2.0, GRADIENTS))["agrees"]
    assert not compare((2.1, GRADIENTS), (2.0, GRADIENTS))["agrees"]


def test_values_that_are_not_finite_never_agree():
    found = compare((2.0, changed(np.nan)), (2.0, GRADIENTS))
    assert (found["agrees"], found["part"], found["gradient_error"]) == (False, "small", None)
    assert not compare((np.nan, GRADIENTS), (2.0, GRADIENTS))["agrees"]
