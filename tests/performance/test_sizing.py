import logging

import jax
import pytest

import sdm_jax
from sdm_jax.config import load_config
from sdm_jax.performance import bench_sdm, counting, plan, sizing
from sdm_jax.sdm.workload import SdmWorkload
from tests.helpers import HALF_MODEL


def smoke(**overrides):
    return load_config("smoke", HALF_MODEL | {"batch_size": 48} | overrides)


@pytest.fixture(scope="module")
def needs():
    return plan.estimated_bytes(SdmWorkload(smoke(), jax.devices()))


@pytest.fixture
def untraced(monkeypatch, needs):
    """Spares each case the traces of the same step."""
    monkeypatch.setattr(plan, "estimated_bytes", lambda workload: needs)
    monkeypatch.setattr(counting, "flops_per_clip", lambda workload: {})


def fitted(config, earlier=None):
    sizing.fit_to_devices(config, earlier, sdm_jax.load_backbone("random"))
    return config


@pytest.mark.parametrize(("share", "parts"), [(1, 1), (0.21, 6), (0, 12)])
def test_the_fewest_microbatches_that_fit_are_chosen(monkeypatch, needs, untraced, share, parts):
    monkeypatch.setattr(sizing, "_device_bytes", lambda: needs[0] + share * needs[1])
    assert fitted(smoke()).speed.accumulate == parts


def test_a_users_choice_and_a_resumed_runs_stand(monkeypatch, untraced):
    monkeypatch.setattr(sizing, "_device_bytes", lambda: 1)
    assert fitted(smoke(**{"speed.accumulate": 1})).speed.accumulate == 1
    earlier = dict(devices=4, config=dict(speed=dict(accumulate=3)))
    assert fitted(smoke(), earlier).speed.accumulate == 3


def test_a_slow_cpu_is_told_the_time_and_evaluates_less(monkeypatch, caplog):
    monkeypatch.setattr(sizing, "SURELY_FITS", float("inf"))
    monkeypatch.setattr(sizing, "SLOW_FLOPS", 1)
    monkeypatch.setattr(bench_sdm, "CPU_MATMUL", 64)
    monkeypatch.setattr(logging.getLogger("sdm_jax"), "propagate", True)
    config = fitted(smoke(batch_size=8, steps=2**31 - 1, eval_clips=20))
    assert (config.eval_at_start, config.eval_clips) == (False, 20)
    assert "and the run" in caplog.text and "configs/quick.py" in caplog.text


@pytest.mark.parametrize("chosen", [{}, {"readouts.fit": True}])
def test_a_slow_cpu_fits_readouts_only_if_asked(monkeypatch, untraced, chosen):
    monkeypatch.setattr(sizing, "SLOW_FLOPS", -1)
    monkeypatch.setattr(sizing, "_warn_of_time", lambda *_: None)
    tiny = {"features.backbone": "random", "data.feed": "frames", "features.dtype": "float32"}
    monkeypatch.setattr(sizing, "SURELY_FITS", float("inf"))
    assert fitted(load_config("sdm", tiny | chosen)).readouts.fit == bool(chosen)


def test_a_slow_cpu_is_noticed_however_much_memory_it_has(monkeypatch, untraced):
    monkeypatch.setattr(sizing, "_device_bytes", lambda: 1e18)
    monkeypatch.setattr(sizing, "SLOW_FLOPS", -1)
    monkeypatch.setattr(sizing, "_warn_of_time", lambda *_: None)
    tiny = {"features.backbone": "random", "data.feed": "frames", "features.dtype": "float32"}
    assert not fitted(load_config("sdm", tiny)).readouts.fit
