import io
import json
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import redirect_stderr
from unittest import mock

import filelock
import numpy as np
import pytest

from sdm_jax.main import main
from sdm_jax.performance import sizing
from sdm_jax.training import workdir as workdirs
from sdm_jax.training.metrics import Metrics, read_metrics
from sdm_jax.training.workdir import saved_step
from tests.helpers import (
    HALF_MODEL,
    SDM,
    figures,
    flags,
    on_one_device,
    own_videos,
    snapshot,
    wait_until,
    with_file_limit,
    write_videos,
)

# A run that is stopped after step 14 has many steps left, and passes two more checkpoints.
SCHEDULE = {"steps": 36, "log_every": 1, "checkpoint_every": 12, "keep_checkpoints": 5}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("train") / "my run's [data]"
    write_videos(folder / "videos", [6, 7, 8, 9, 2])
    return folder


@pytest.fixture(scope="module")
def arguments(folder):
    overrides = (
        own_videos(folder) | HALF_MODEL | SCHEDULE | {"data.mix": "synthetic", "eval_every": 16}
    )
    return ["--config", "smoke", *flags(overrides)]


def train(arguments, workdir):
    """Trains as a process of its own would, and returns the log."""
    with on_one_device(), redirect_stderr(io.StringIO()) as log:
        assert main([*arguments, f"--workdir={workdir}"]) == 0, log.getvalue()
    return log.getvalue()


@pytest.fixture(scope="module")
def unbroken(folder, arguments):
    said = train(arguments, folder / "work")
    assert "04.mkv: is too short to train on. It gives 2 of the 3 frames" in said
    assert "absl" not in said
    return folder / "work"


def test_a_run_learns_and_logs(unbroken):
    rows = read_metrics(unbroken)
    assert [row["step"] for row in rows] == list(range(1, 37))
    assert all(row["clips_per_s"] > 0 and row["data_wait"] >= 0 for row in rows)
    held_out = [row for row in rows if "held_out_loss" in row]
    assert [row["step"] for row in held_out] == [1, 16, 32, 36]
    assert held_out[-1]["held_out_loss"] < held_out[0]["held_out_loss"] / 2
    assert len({row["held_out_no_change"] for row in held_out}) == 1
    for row in held_out:  # Of the two sources, only one knows its motion.
        probes = [name for name in row if name.startswith("probe_") and "/" not in name]
        assert len(probes) == 4 and all(row[x] == row[f"{x}/synthetic"] for x in probes)


def test_a_stopped_run_goes_on_as_if_unbroken(unbroken, arguments, tmp_path):
    def interrupted(metrics, step, row, write=Metrics.write):
        write(metrics, step, row)
        if step == 3:
            signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(Metrics, "write", interrupted):
        said = train(arguments, tmp_path)
    assert "Stopped by SIGTERM" in said and "The model is in" not in said
    assert 3 <= saved_step(tmp_path) == len(read_metrics(tmp_path)) < 12

    command = [*SDM, *arguments, "--workdir", tmp_path]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        wait_until(
            lambda: (
                process.poll() or (saved_step(tmp_path) >= 12 and len(read_metrics(tmp_path)) >= 14)
            )
        )
        process.kill()
        assert process.wait() == -9 and saved_step(tmp_path) < 36
        log.seek(0)
        assert b"Resuming from step" in log.read()
    said = train(arguments, tmp_path)
    assert "Resuming from step" in said and "The model is in" in said
    assert figures(tmp_path) == figures(unbroken)


def test_a_checkpoint_from_one_device_goes_on_on_four(unbroken, arguments, tmp_path):
    copy = shutil.copytree(unbroken, tmp_path / "work")
    shutil.rmtree(copy / "checkpoints" / "36")
    assert main([*arguments, f"--workdir={copy}", "--config.mesh.fsdp=2"]) == 0
    for found, expected in zip(figures(copy)[24:], figures(unbroken)[24:], strict=True):
        np.testing.assert_allclose(list(found.values()), list(expected.values()), rtol=1e-4)


def test_a_finished_run_is_left_alone(unbroken, arguments):
    before = snapshot(unbroken)
    others = flags({"steps": 24, "learning_rate": 0.5})
    assert main([*arguments, f"--workdir={unbroken}", *others]) == 0
    assert snapshot(unbroken) == before


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("model.width=64", "config.model.width=32, not 64"),
        ("model.joint=false", "config.model.joint=True, not False"),
        ("loss.distance=l1", "config.loss.distance=mse, not l1"),
        ("seed=1", "config.seed=0, not 1"),
        ("features.blocks=-1", "a run on other features"),
        ("data.mix=synthetic:3,videos:1", "share of synthetic and videos have changed"),
    ],
)
def test_another_model_is_refused_and_nothing_changes(unbroken, arguments, refusal, override, said):
    before = snapshot(unbroken.parent)
    assert said in refusal(*arguments, "--workdir", unbroken, f"--config.{override}")
    assert snapshot(unbroken.parent) == before


def test_new_videos_are_reported_and_trained_on_only_if_allowed(
    unbroken, arguments, refusal, tmp_path
):
    copy = shutil.copytree(unbroken.parent, tmp_path / "copy")
    moved = [*(x.replace(str(unbroken.parent), str(copy)) for x in arguments), "--workdir"]
    assert main([*moved, str(copy / "work")]) == 0
    write_videos(copy / "videos", [5], first=9)
    assert "videos have changed" in refusal(*moved, copy / "work")
    assert main([*moved, str(copy / "work"), "--config.data.allow_changes=true"]) == 0


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("run.json", json.dumps(dict(format=1, model="scr4tch")), "a run of scr4tch, not of sdm"),
        ("run.json", json.dumps(dict(format=2, model="sdm")), "Upgrade sdm-jax"),
        ("run.json", "[]", "is not the record of a run"),
        ("metrics.jsonl", "{}\n", "another program's run"),
    ],
)
def test_a_foreign_work_directory_is_kept(arguments, refusal, tmp_path, name, content, said):
    (tmp_path / name).write_text(content)
    before = snapshot(tmp_path)
    assert said in refusal(*arguments, "--workdir", tmp_path)
    assert snapshot(tmp_path) == before


def test_two_runs_cannot_share_a_work_directory(arguments, refusal, tmp_path):
    with filelock.FileLock(tmp_path / "lock"):
        assert "another run is using it" in refusal(*arguments, "--workdir", tmp_path)


def test_a_run_that_another_overtook_is_refused(unbroken, arguments, refusal, tmp_path):
    def overtaken(workdir, writing=workdirs.writing):
        return writing(shutil.copytree(unbroken, workdir))

    with mock.patch.object(workdirs, "writing", overtaken):
        assert "another run wrote it" in refusal(*arguments, "--workdir", tmp_path / "work")


def test_a_large_extraction_is_not_started_by_training(refusal, tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "fit_to_devices", mock.Mock())  # It would trace the step.
    overrides = {"data.root": tmp_path / "data", "features.image_size": 8000}
    message = refusal(
        "--config=smoke", "--workdir", tmp_path, *flags(overrides | {"data.synthetic.clips": 1000})
    )
    assert "lacks 1,008 videos of 'synthetic', about 258 GB. Run `sdm extract`" in message
    assert not (tmp_path / "data").exists()


def test_a_full_disk_stops_the_run_and_loses_nothing(unbroken, arguments, tmp_path):
    """The lower limit stops the logs, and the higher one a checkpoint."""
    work = shutil.copytree(unbroken, tmp_path / "work")
    for step in (24, 36):
        shutil.rmtree(work / "checkpoints" / str(step))
    for limit, said in [(5_000, "File too large"), (14_000, "not be written")]:
        command = [*with_file_limit(limit), *SDM, *arguments, "--workdir", work]
        full = subprocess.run(command, capture_output=True, text=True)
        assert full.returncode == 2 and "Traceback" not in full.stderr
        assert said in full.stderr.splitlines()[-1] and saved_step(work) == 12
    train(arguments, work)
    assert figures(work) == figures(unbroken)


def test_writes_that_a_failed_checkpoint_abandons_do_not_follow_the_message():
    """Orbax leaves coroutines like these, one not started and one half done, to the collector."""
    program = """
import asyncio, atexit, sys
from sdm_jax import main

async def write():
    try:
        await asyncio.sleep(0)
    finally:
        asyncio.get_running_loop()

def fail(arguments):
    writes = [write(), write()]
    writes[1].send(None)
    atexit.register(writes.clear)
    raise main.UserError("the disk is full")

main._run = fail
sys.exit(main.main([]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (2, "error: the disk is full\n")
