"""Nothing here asserts a speed."""

import json
import subprocess
import sys

import pytest

from sdm_jax.main import main
from sdm_jax.performance import bench_pipeline, bench_sdm, timing

# Dynamo traces the baseline as it would for Inductor, whose C++ takes minutes to build.
BARE = """
import functools, sys
absent = "av grain orbax PIL tqdm xxhash huggingface_hub safetensors tensorboardX"
sys.modules.update(dict.fromkeys(absent.split()))
import torch
torch.compile = functools.partial(torch.compile, backend="eager")
from sdm_jax.main import main
sys.exit(main(["bench", "--config=smoke", "--json", "--rounds=2"]))
"""


def test_the_step_is_timed_with_no_data_library():
    figures = json.loads(subprocess.check_output([sys.executable, "-c", BARE]))
    ours, *theirs = figures["steps"].values()
    assert len(theirs) == 3
    assert figures["speedup"] == ours["clips_per_s"] / max(x["clips_per_s"] for x in theirs)
    assert ours["flops_per_clip"] < theirs[1]["flops_per_clip"] < theirs[0]["flops_per_clip"]
    for row in figures["steps"].values():
        assert row["spread"][0] <= row["clips_per_s"] <= row["spread"][1]
        rate = row["clips_per_s"] * row["flops_per_clip"]
        assert row["mfu"] == pytest.approx(rate / figures["matmul_flops_per_s"])
    assert f"Speedup: {figures['speedup']:.2f} over pytorch" in bench_sdm._text(figures)


def test_the_other_parts_are_timed_and_leave_nothing(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bench_pipeline, "SIZES", (30, 300))
    monkeypatch.setattr(timing, "MIN_SECONDS", 0)
    parts = ["--parts", "pipeline", "extraction", "training"]
    assert main(["bench", "--config=smoke", "--json", "--rounds=1", *parts]) == 0
    figures = json.loads(capsys.readouterr().out)
    pipeline = figures["pipeline"]
    slowest = min(x["clips_per_s"] for x in pipeline["by_clips"].values())
    assert pipeline["share_of_raw"] == pytest.approx(slowest / pipeline["raw"]["clips_per_s"])
    assert pipeline["bytes_per_clip"] == 3 * (16 * 64 + 4 * 64)
    assert 0 <= figures["training"]["data_wait_share"] < 1
    assert all(x in bench_sdm._text(figures) for x in ("raw preadv", "Extraction: ", "Training: "))
    assert not list(tmp_path.iterdir())
