import pytest

from sdm_jax.config import load_config
from sdm_jax.errors import UserError
from sdm_jax.training import loop, sharding
from sdm_jax.training.watching import SkipWatch
from tests.training.regression import Regression, saved


def test_a_frozen_run_stops_and_resumes_with_a_higher_limit(tmp_path):
    def train(limit):
        overrides = {"steps": 500, "log_every": 100, "eval_every": 500, "checkpoint_every": 300}
        config = load_config("scr4tch_smoke", overrides | {"optimizer.skip_norm": limit})
        mesh = sharding.make_mesh(1, 8)
        loop.train(Regression(mesh), config, mesh, tmp_path)

    with pytest.raises(UserError, match="frozen: 181 of the 200 updates up to step 381"):
        train(1e-6)
    assert saved(tmp_path) == [300]
    train(100.0)
    assert saved(tmp_path) == [300, 500]


def test_frequent_skips_pass_but_a_short_run_of_nothing_else_does_not():
    often, always = SkipWatch(), SkipWatch()
    for step in range(1, 1001):
        often.add(dict(skipped=step % 5), step, last=step == 1000)
    for step in range(1, 20):
        always.add(dict(skipped=True), step)
    with pytest.raises(UserError, match="20 of the 20"):
        always.add(dict(skipped=True), 20, last=True)
