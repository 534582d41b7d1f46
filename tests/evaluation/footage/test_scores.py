import numpy as np
import pytest

from sdm_jax.evaluation.footage.scores import scores


def test_each_score_counts_only_the_transitions_that_bear_on_it():
    camera = [  # true, and read
        ([0, 0, 1, 10, 0, 0], [0.5, 0, 1, 8, 0, 0]),  # 27° off
        ([1, 0, 0, 0, 4, 0], [-1, 0, 0, 0, -4, 0]),  # reversed
        ([0, 1, 0, 0, 0, 5], [0, 0, 0, 0, 0, 4]),  # no step read
        ([0, 0, 0, 1, 0, 0], [1, 0, 0, -9, 0, 0]),  # too small a turn, and no step
        ([0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0.3, 0]),
        ([np.nan] * 6, [1] * 6),
    ]
    mover = [([0.1, 0], [1, 0.9]), ([0, 0.1], [1, 0.9]), ([0.01, 0], [1, 0]), ([np.nan, 0], [1, 0])]
    pairs = [
        tuple({of: np.array(x, float)} for x in zip(*rows, strict=True))
        for of, rows in dict(camera=camera, object=mover).items()
    ]
    expected = dict(turn_error=0.2, turn_sign=2 / 3, heading_30=1 / 3, object_45=0.5)
    assert scores(pairs) == pytest.approx(expected | dict(still_turn_deg=0.3))
    assert scores(pairs[1:]) == dict.fromkeys(scores(pairs)) | dict(object_45=0.5)
