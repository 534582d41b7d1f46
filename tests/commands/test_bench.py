"""Nothing here asserts a speed. Each job is run and timed, and then given a time that we chose."""

import json
import os
import subprocess
import sys

import pytest

from sdm_jax.main import main
from sdm_jax.performance import bench_data, bench_sdm, timing
from sdm_jax.sdm import loading
from tests.models import small_model

# The baselines' process starts with this too. Dynamo traces the baseline as it would for Inductor,
# whose C++ takes minutes to build.
START = """
import functools, sys
import tests.startup.sitecustomize
absent = "av grain orbax PIL tqdm xxhash huggingface_hub safetensors tensorboardX"
sys.modules.update(dict.fromkeys(absent.split()))
if "-m" in sys.argv:
    import torch
    torch.compile = functools.partial(torch.compile, backend="eager")
"""
BARE = """
import sys
from sdm_jax.main import main
from sdm_jax.performance import bench_sdm, timing

SECONDS = {"sdm_jax": [0.1, 0.4], "pytorch literal": [4, 4], "pytorch eager": [1, 1]}
SECONDS |= {"pytorch compiled": [2, 2], "matmul 0": [8 / 4096] * 2, "matmul 1": [2 / 4096] * 2}
SECONDS |= {"sdm_jax float32": [1, 1], "pytorch float32": [2, 2]}
SECONDS |= {"sdm_jax bfloat16": [4, 4], "pytorch bfloat16": [1, 1]}
def interleave(jobs, rounds, timed=timing.interleave):
    return {name: SECONDS[name][: len(x)] for name, x in timed(jobs, rounds).items() if min(x) > 0}
timing.interleave, timing.MIN_SECONDS, bench_sdm.CPU_MATMUL = interleave, 0, 128
command = ["bench", "--config=smoke", "--config.data.frames=2", "--json", "--rounds=2"]
assert not main([*command, "--config.model.joint=True", "--parts", "step", "backbone"])
assert "torch" not in sys.modules
"""


def test_the_step_and_the_backbone_are_timed_with_no_data_library(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(START)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    figures = json.loads(subprocess.check_output([sys.executable, "-c", BARE]))
    ours, *theirs = figures["steps"].values()
    assert len(theirs) == 3
    assert ours["flops_per_clip"] < theirs[1]["flops_per_clip"] < theirs[0]["flops_per_clip"]
    # A step has 8 clips. Ours ran at 80 and 20 clips a second, and the best baseline at 8.
    assert [x["clips_per_s"] for x in (ours, *theirs)] == [50, 2, 8, 4]
    assert [x["spread"] for x in (ours, *theirs)] == [[20, 80], [2, 2], [8, 8], [4, 4]]
    assert figures["speedup"] == 6.25 and figures["speedup_spread"] == [2.5, 10]
    assert [x["speedup"] for x in figures["backbone"].values()] == [2, 0.25]
    assert "Speedup: 6.25 over pytorch eager" in bench_sdm.as_text(figures)
    # The faster product of two matrices of side 128 did its 2²² FLOP in 2⁻¹¹ seconds.
    assert figures["matmul_flops_per_s"] == 8_589_934_592
    shares = [x["mfu"] / x["flops_per_clip"] for x in (ours, *theirs)]
    assert shares == pytest.approx([5.821e-9, 2.328e-10, 9.313e-10, 4.657e-10], rel=1e-3, abs=0)


def test_the_other_parts_are_timed_and_leave_nothing(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bench_data, "SIZES", (30, 300))
    monkeypatch.setattr(timing, "MIN_SECONDS", 0)
    timed, seconds = timing.interleave, {"raw": [1], "30": [2], "300": [4]}

    def interleave(jobs, rounds):
        return {name: seconds.get(name, x) for name, x in timed(jobs, rounds).items()}

    monkeypatch.setattr(timing, "interleave", interleave)
    monkeypatch.setattr(loading, "load", lambda name: small_model())
    parts = ["--parts", "embedding", "pipeline", "extraction", "training"]
    assert main(["bench", "--config=smoke", "--json", "--rounds=1", *parts]) == 0
    figures = json.loads(capsys.readouterr().out)
    pipeline = figures["pipeline"]
    # A timing reads 16 batches of 8 clips, and the slower index sets the share.
    assert [x["clips_per_s"] for x in pipeline["by_clips"].values()] == [64, 32]
    assert pipeline["raw"]["clips_per_s"] == 128 and pipeline["share_of_raw"] == 0.25
    assert pipeline["bytes_per_clip"] == 3 * (16 * 64 + 4 * 64)
    assert 0 <= figures["training"]["data_wait_share"] < 1
    text = bench_sdm.as_text(figures)
    assert all(x in text for x in ("raw preadv", "Extraction: ", "Training: ", "Embedding, "))
    assert all(x["speedup"] > 0 for x in figures["embedding"].values())
    assert not list(tmp_path.iterdir())
