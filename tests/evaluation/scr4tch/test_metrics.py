import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from sdm_jax.evaluation.scr4tch import metrics, views
from sdm_jax.scr4tch import geometry

RNG = np.random.default_rng(0)


def turned(degrees):
    return Rotation.from_euler("y", np.array(degrees, float)[:, None], degrees=True)


def test_pose_scores_count_known_errors():
    true = geometry.compose(turned([10] * 4).as_matrix(), np.tile([1.0, 0, 0], (4, 1)))
    moves = turned([0, 20, 178, 0]).apply([3, 0, 0]) * [[1], [1], [1], [0]]
    scores = metrics.pose_scores(
        geometry.compose(turned([10, 14, 20, 50]).as_matrix(), moves), true
    )
    assert scores["rotation error, degrees"] == pytest.approx((13.5, 10))
    assert [scores[f"RRA@{x}"] for x in (5, 15, 30)] == [(0.5, 0), (0.75, 1), (0.75, 1)]
    assert [scores[f"RTA@{x}"][0] for x in (5, 15, 30)] == [0.5, 0.5, 0.75]
    assert scores["RTA@30 unfolded"] == (0.5, 1)


def test_random_directions_score_chance_and_a_still_camera_has_none():
    guess, true = (geometry.compose(np.eye(3), RNG.normal(size=(2000, 3))) for _ in range(2))
    ours, constant = metrics.pose_scores(guess, true)["RTA@30"]
    chance = 1 - np.cos(np.radians(30))
    assert ours == pytest.approx(chance, abs=0.025) and chance < constant < chance + 0.04
    assert "RTA@30" not in metrics.pose_scores(guess[:2], np.tile(np.eye(4), (2, 1, 1)))


def test_the_trajectory_error_forgives_a_similarity_but_no_mirror():
    path = RNG.normal(size=(20, 3))
    assert metrics.trajectory_error(3 * turned([40]).apply(path) + 5, path) < 1e-12
    assert metrics.trajectory_error(-path, path) > 0.5
    assert metrics.trajectory_error(0 * path, path) == pytest.approx(path.var(axis=0).sum() ** 0.5)


def test_a_true_pose_is_carried_into_a_predictions_axes_and_scale():
    true = geometry.compose(Rotation.random(4, RNG).as_matrix(), RNG.normal(size=(4, 3)))
    predicted = geometry.compose(turned([70]).as_matrix()[0], np.ones(3)) @ true
    predicted[:, :3, 3] *= 0.2
    np.testing.assert_allclose(views.transfer(true[3], true[:3], predicted[:3]), predicted[3])


def test_image_scores_follow_their_definitions():
    a, b = RNG.random((2, 11, 11, 1))
    line = np.exp(-0.5 * (np.arange(-5, 6) / 1.5) ** 2)
    weights = np.outer(line, line).ravel()
    x, y = (np.average(z.ravel(), weights=weights) for z in (a, b))
    (xx, xy), (_, yy) = np.cov(a.ravel(), b.ravel(), aweights=weights, bias=True)
    expected = (2 * x * y + 1e-4) * (2 * xy + 9e-4) / (x * x + y * y + 1e-4) / (xx + yy + 9e-4)
    assert metrics.ssim(a, b) == pytest.approx(expected)
    assert metrics.psnr(a, a + 0.1) == pytest.approx(20)
    assert metrics.leak(a + 0.25 * b, a, b) == pytest.approx(0.25)
    found = metrics.mask_scores(np.arange(8) < 2, (np.arange(8) > 0) & (np.arange(8) < 5))
    assert found == dict(IoU=0.2, precision=0.5, recall=0.25)


def test_time_may_run_either_way_but_must_pass():
    times = np.array([[0, 1, 5, 6], [3, 2, 1, 0], [1, 0, 2, 3], [1, 1, 1, 1]])
    assert [metrics.order(x[None]) for x in times] == pytest.approx([1, 1, 0.8, 0])
