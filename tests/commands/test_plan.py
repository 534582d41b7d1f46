import json
import subprocess
from importlib.util import find_spec

import pytest

from sdm_jax.data.store import Store
from sdm_jax.main import main
from tests.helpers import HALF_MODEL, SDM, flags


@pytest.fixture
def plan(capsys):
    def run(*arguments):
        capsys.readouterr()
        command = ["plan", "--config=smoke", *flags(HALF_MODEL), "--devices=4", "--json"]
        assert main([*command, *arguments]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_the_planned_stores_are_those_that_extraction_writes(plan, tmp_path):
    figures = plan("--rate=100")
    for feed, folder in dict(features="features", frames="features-frames").items():
        overrides = flags({"data.root": tmp_path, "data.feed": feed})
        assert main(["extract", "--config=smoke", *overrides]) == 0
        size = sum(x.stat().st_size for x in (tmp_path / folder).glob("*/shards/*.[pf]*"))
        frame = sum(x[0].nbytes for x in Store.open(tmp_path / folder).table("synthetic").read(0))
        assert figures["feeds"][feed]["store_bytes"] == pytest.approx(size, rel=0.01)
        assert figures["feeds"][feed]["read_bytes_per_s"] == 4 * 100 * 3 * frame
    assert figures["backend"] == "cpu" and not figures["compiled"]
    assert (
        3 * 4 * figures["params"] < figures["state_bytes_per_device"] < figures["bytes_per_device"]
    )


def test_sharding_and_accumulating_save_memory_and_a_slow_disk_calls_for_frames(plan):
    wide = flags({"features.backbone": "facebook/dinov2-small", "features.image_size": 56})
    plain = plan(*wide, "--config.batch_size=128", "--disk=100", "--compile")
    estimate = plan(*wide, "--config.batch_size=128")["bytes_per_device"]
    assert 0.5 < estimate / plain["bytes_per_device"] < 2
    lean = plan(
        *wide,
        *flags({"batch_size": 128, "mesh.fsdp": 4, "speed.accumulate": 4}),
        "--disk=0.1",
        "--compile",
    )
    assert lean["state_bytes_per_device"] < plain["state_bytes_per_device"] / 3
    assert lean["bytes_per_device"] < plain["bytes_per_device"] / 2
    # Three more microbatches each compute WWᵀ and its gradient, among a device's 32 clips.
    assert lean["flops_per_clip"] - plain["flops_per_clip"] == 3 * 2 * (2 * 4608 * 32**2) / 32
    assert (plain["recommended_feed"], lean["recommended_feed"]) == ("features", "frames")


def test_the_text_names_what_it_could_not_count(capsys):
    options = flags(HALF_MODEL | {"data.videos": "mine"})
    assert main(["plan", "--config=smoke", "--devices=4", *options]) == 0
    said, progress = capsys.readouterr()
    assert "Counting FLOPs" in progress and "Counting" not in said and "Compiling" not in progress
    assert "Add --compile" in said and "leave out videos" in said and "skip no work" in said


def test_clips_that_training_would_refuse_are_refused(refusal):
    assert "kubric scenes have 10 frames, not 16" in refusal(
        "plan", "--config=sdm", "--config.data.frames=16"
    )


@pytest.mark.skipif(not find_spec("jax_plugins"), reason="needs the cuda extra")
def test_the_h100s_kernels_do_the_flops_that_the_plan_counts(tmp_path):
    overrides = flags({"model.dtype": "bfloat16", "model.width": 128, "batch_size": 16})
    command = [*SDM, "plan", "--config=smoke", *overrides, "--target=h100", "--devices=2", "--json"]
    found = json.loads(subprocess.check_output([*command, f"--hlo={tmp_path}/step.hlo"]))
    assert found["matmul_flops"] == pytest.approx(found["counted_flops"], rel=0.05)
    assert found["bytes_sent"] == pytest.approx(found["collective_bytes_per_device"], rel=0.05)
    assert found["clips_per_s_per_device"] == pytest.approx(8 / found["model_seconds"])
    assert "fmha" in (tmp_path / "step.hlo").read_text()


@pytest.mark.skipif(bool(find_spec("jax_plugins")), reason="has the cuda extra")
def test_a_target_names_the_extra_that_it_needs(refusal):
    assert "the `cuda` extra" in refusal("plan", "--config=smoke", "--target=h100")
