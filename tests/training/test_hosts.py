"""Two real processes, joined on loopback."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from sdm_jax.main import main
from sdm_jax.training.workdir import saved_step
from tests.helpers import HALF_MODEL, WITHOUT_TORCH, figures, flags, free_port, wait_until

LOCAL = Path(__file__).parents[2] / "launch" / "local.sh"
STEPS = 32


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="module")
def overrides(root):
    schedule = dict(
        steps=STEPS, log_every=1, eval_every=16, checkpoint_every=16, learning_rate=3e-4
    )
    return flags(schedule | HALF_MODEL | {"data.root": root, "mesh.fsdp": 2})


@pytest.fixture(scope="module", autouse=True)
def alone(overrides, tmp_path_factory):
    """The rows of one process."""
    workdir = tmp_path_factory.mktemp("alone")
    assert main(["--config=smoke", *overrides, f"--workdir={workdir}"]) == 0
    return [pytest.approx(row, rel=1e-4) for row in figures(workdir)]


@pytest.fixture
def local(overrides, tmp_path):
    def run(*options):
        env = os.environ | dict(PROCESSES="2", PORT=str(free_port()), PYTHON=sys.executable)
        command = [*WITHOUT_TORCH, LOCAL, *options, "smoke", tmp_path / "work", *overrides]
        return subprocess.Popen(command, env=env, text=True, stdout=subprocess.PIPE)

    return run


@pytest.fixture
def pair(local, tmp_path):
    """Starts the two that the local script would. Process 1 can be given more arguments."""
    started = []

    def start(*more):
        first, second = map(shlex.split, local("--dry-run").communicate()[0].splitlines())
        for i, command in enumerate([first, [*second, *more]]):
            with (tmp_path / f"{i}.log").open("w") as log:
                started.append(subprocess.Popen([*WITHOUT_TORCH, *command], stderr=log))
        return started

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_the_local_script_has_the_losses_of_one_process_and_sigterm_to_one_saves_on_both(
    local, overrides, alone, tmp_path
):
    work = tmp_path / "work"
    with local() as script:
        wait_until(lambda: len(figures(work)) > 16 or script.poll() is not None)
        children = psutil.Process(script.pid).children()
        next(x for x in children if "--process=1" in x.cmdline()).terminate()
        said = script.communicate(timeout=300)[0]
    assert script.returncode == 0 and said.count("parameters on 2 cpu") == 1
    assert len(list((work / "tensorboard").iterdir())) == 1
    assert 16 < saved_step(work) == len(figures(work)) < STEPS
    assert main(["--config=smoke", *overrides, f"--workdir={work}"]) == 0
    assert figures(work) == alone
    with local() as script:
        assert script.communicate(timeout=300)[0].count("The model is in") == 1
    assert script.returncode == 0


def test_a_damaged_shard_on_one_host_ends_both(pair, root, tmp_path):
    copy = shutil.copytree(root, tmp_path / "copy")
    (shard,) = copy.rglob("*.patches")
    shard.write_bytes(bytes(shard.stat().st_size))
    processes = pair(f"--config.data.root={copy}")
    assert [process.wait(300) for process in processes] == [2, 2]
    assert f"{shard.name}: is damaged" in (tmp_path / "1.log").read_text()
    assert "Process 0 lost contact" in (tmp_path / "0.log").read_text()


def test_hosts_with_different_videos_are_refused(pair, tmp_path):
    processes = pair(f"--config.data.root={tmp_path}", "--config.data.synthetic.clips=16")
    assert all(process.wait(300) for process in processes)
    assert "holds other videos or features on each host" in (tmp_path / "0.log").read_text()
    assert not (tmp_path / "work" / "run.json").exists()
