"""`sdm tune` on four simulated devices. Nothing here asserts a speed."""

import json
from operator import itemgetter

import pytest

from sdm_jax.main import main
from sdm_jax.performance import bench_sdm, timing, trials, tune
from sdm_jax.sdm import learner
from tests.helpers import HALF_MODEL, flags


def test_a_device_whose_cudnn_attention_fails_is_tuned_without_it(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(learner, "has_flash", lambda device, module: True)
    monkeypatch.setattr(timing, "MIN_SECONDS", 0)
    monkeypatch.setattr(bench_sdm, "CPU_MATMUL", 64)
    monkeypatch.setattr(tune, "has_pytorch", lambda: False)  # test_bench.py times the baselines.
    monkeypatch.setattr(
        trials, "candidates", lambda x, every=trials.candidates: itemgetter(0, -1)(every(x))
    )
    # The steps stay in float32, so that other tests have the same programs.
    check, rounded = tune.check_agreement, {"model.dtype": "bfloat16"}
    monkeypatch.setattr(tune, "check_agreement", lambda x: check(x.changed(rounded)))
    options = flags(HALF_MODEL | {"steps": 900_000})
    assert main(["tune", "--config=smoke", *options, f"--workdir={tmp_path}", "--rounds=1"]) == 0
    said = capsys.readouterr().out
    found = json.loads((tmp_path / "tune" / "tune.json").read_text())

    plain, cudnn = found["agreement"].values()
    assert plain["agrees"] and 1e-4 < plain["gradient_error"] < 0.05
    assert not cudnn["agrees"] and cudnn["error"] and "FAILED" in said
    best = found["best"]
    assert found["devices"] == 4 and len(found["trials"]) == 2
    assert best["overrides"]["speed.flash_attention"] is False
    assert best["hours"] == pytest.approx(2_000 / best["clips_per_s"])
    work = best["clips_per_s"] / 4 * best["flops_per_clip"]
    assert best["mfu"] == pytest.approx(work / best["matmul_flops_per_s"])
    assert best["step_seconds"] == pytest.approx(8 / best["clips_per_s"])
    assert best["model_seconds"] is None and "no modelled time" in said
    assert found["feeds"]["by_feed"].keys() == {"features", "frames"}
    assert all(min(x.values()) > 0 for x in found["feeds"]["by_feed"].values())
    assert min(found["feeds"]["copy_bytes_per_s"].values()) > 0 and "in pieces" in said
    assert found["profile"]["stages"]["joint scan"]["seconds"] > 0
    assert found["pytorch"]["backbone"]["bfloat16"]["sdm_jax"]["frames_per_s"] > 0
    for words in ("--config.speed.flash_attention=false", "unattributed", "is not installed"):
        assert words in said


def test_a_device_that_disagrees_gives_status_1(tmp_path, capsys, monkeypatch):
    wrong = {
        "plain attention": dict(agrees=False, part="head", loss_error=0.5, gradient_error=None)
    }
    monkeypatch.setattr(tune, "tune", lambda *_: [("agreement", wrong)])
    assert main(["tune", "--config=smoke", f"--workdir={tmp_path}"]) == 1
    said = capsys.readouterr().out
    assert "DIFFERS" in said and "not finite, in head" in said and "do not train on it" in said


def test_another_model_is_refused(refusal):
    assert "is for SDM" in refusal("tune", "--config=scr4tch_smoke")
