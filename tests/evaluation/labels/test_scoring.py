import numpy as np
import pytest

from sdm_jax.evaluation.labels import fitting
from sdm_jax.evaluation.labels.descriptors import BASELINES, TOKENS
from sdm_jax.evaluation.labels.scoring import fit_and_score


def test_a_linear_truth_is_found_and_the_test_labels_choose_nothing():
    rng = np.random.default_rng(0)
    x = {name: rng.normal(3, 1, (200, 4)) for name in (*TOKENS, *BASELINES)}
    truth = x["residual"] @ [2, -1, 0, 0] + 1000
    parts = fitting.assign_parts(groups := np.arange(200), truth, [])
    test = parts == fitting.TEST
    weights, report = fit_and_score(x, truth, groups, parts, [])
    assert report["chosen"] == "residual" and report["difference"]["high"] < -1
    assert weights[:, 0] == pytest.approx([2, -1, 0, 0, 1000], abs=0.05)

    constant = report["scores"]["constant"]
    squares = (truth[test] - truth[~test].mean()) ** 2
    assert constant["test"] == pytest.approx(squares.mean() ** 0.5)
    normal_width = 2 * 1.96 * squares.std() / np.sqrt(40)
    assert constant["high"] ** 2 - constant["low"] ** 2 == pytest.approx(normal_width, rel=0.15)

    misled = np.where(test, x["primary"][:, 0], truth)
    again, other = fit_and_score(x, misled, groups, parts, [])
    assert (again == weights).all() and other["baseline"] == report["baseline"]
    errors = fitting.apply(weights, x["residual"][test])[:, 0] - misled[test]
    assert other["scores"]["residual"]["test"] == pytest.approx(np.mean(errors**2) ** 0.5)
