"""Each plot draws the numbers it is given, where its labels say."""

import matplotlib
import numpy as np
import pytest

from sdm_jax.evaluation.probemotion import report
from sdm_jax.reporting import page
from tests.evaluation.probemotion.report import invented


@pytest.fixture
def as_axes(monkeypatch):
    """Makes the plots return their axes."""
    monkeypatch.setattr(page, "to_svg", lambda axes: axes)


def lines(axes):
    return {line.get_label(): line.get_xydata().tolist() for line in axes.lines}


def test_a_source_has_its_own_curve(as_axes):
    rows = [dict(step=1, loss=3), {"step": 2, "held_out_loss": 2, "held_out_loss/ssv2": 1}]
    assert lines(page.losses(rows)) == {"training": [[1, 3]], "held out": [[2, 2]]}
    assert lines(page.losses(rows, "/ssv2")) == {"held out": [[2, 1]]}


def test_a_long_curve_is_averaged(as_axes):
    rows = [dict(step=i, loss=i % 2) for i in range(200_000)]
    steps, losses = np.transpose(lines(page.losses(rows))["training"])
    assert (len(steps), set(losses), steps[0]) == (page.CURVE_POINTS, {0.5}, 249.5)


def test_the_first_losses_do_not_flatten_the_rest(as_axes):
    rows = [dict(step=1, loss=4.4), dict(step=500, loss=0.5), dict(step=1000, loss=0.4)]
    low, high = page.losses([*rows, dict(step=1100, loss=np.nan)]).get_ylim()
    assert 0.35 < low < 0.4 and 0.5 < high < 0.55


def test_bars_stand_over_their_task(as_axes):
    camera, moving_object = (
        dict(primary=invented.score("t", "primary", p), residual=invented.score("t", "residual", r))
        for p, r in [(0.1, 0.2), (0.4, 0.3)]
    )
    axes = report.plot_tokens(camera, moving_object)
    ticks = [x.get_text().split()[0] for x in axes.get_xticklabels()]
    assert {
        (ticks[round(bar.get_center()[0])], bars.get_label()): bar.get_height()
        for bars in axes.containers
        for bar in bars
    } == {("camera", "p"): 0.1, ("camera", "r"): 0.2, ("object", "p"): 0.4, ("object", "r"): 0.3}


def test_context_lengths_are_in_order(as_axes):
    rows = [("primary", 0.2, 4), ("residual", 0.5, 3), ("primary", 0.3, 2)]
    axes = report.plot_context([invented.score("t", *row) for row in rows])
    assert lines(axes) == {"p": [[2, 0.3], [4, 0.2]], "r": [[3, 0.5]]}


def test_truth_runs_along_x_on_equal_axes(as_axes):
    axes = report.plot_predictions(np.array([1.0, 2.0]), np.array([-3.0, 0.0]))
    assert axes.collections[0].get_offsets().tolist() == [[1, -3], [2, 0]]
    assert (axes.get_xlabel(), axes.get_xlim()) == ("true", axes.get_ylim())


def test_a_users_settings_change_nothing():
    rows = invented.metrics(300)
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        styled = page.losses(rows)
        assert matplotlib.rcParams["axes.facecolor"] == "black"
    assert styled == page.losses(rows)
