import numpy as np
import pytest

from sdm_jax.embedding.index import direction_distances, outline


@pytest.mark.parametrize("length", [1, 3, 4, 9])
def test_an_outline_is_the_mean_of_each_quarter(length):
    rows = np.random.default_rng(length).normal(size=(length, 2))
    np.testing.assert_allclose(outline(rows), rows.repeat(4, 0).reshape(4, length, 2).mean(1))


def test_order_in_time_counts_and_length_does_not():
    moves = [[1, -1], [1, 1, 1, -1, -1, -1], [0, 0], [-1, 1]]
    outlines = np.stack([outline(np.array(x)[:, None]) for x in moves])
    found = direction_distances(outlines, outlines[0], "primary", matching=True)
    np.testing.assert_allclose(found, np.array([0, 0, 1, 2]) * 2 / 2.2, atol=1e-6)


def test_direction_counts_for_more_than_speed_and_rest_is_apart():
    speeds = [(-3, 0), (0.3, 0), (0.001, 0.001), (0, 0.3), (-0.4, 0.02)]
    outlines = np.repeat(np.array(speeds, np.float32)[:, None], 4, axis=1)
    slow_left = np.tile([-0.3, 0], (4, 1))
    found = direction_distances(outlines, slow_left, "primary", matching=True)
    assert np.argsort(found).tolist() == [4, 0, 2, 3, 1]
    # Without matching, a token of no motion need not be 0, and its offset changes nothing.
    shifted = [direction_distances(outlines + x, slow_left + x, "primary", False) for x in (0, 9)]
    np.testing.assert_allclose(*shifted, atol=1e-4)
