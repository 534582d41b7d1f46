import errno
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
import tensorstore

from sdm_jax.errors import UserError
from sdm_jax.files import as_path
from sdm_jax.training import checkpoints
from sdm_jax.training.checkpoints import Checkpoints, check_for_checkpoints
from tests.helpers import WITHOUT_TORCH, snapshot, wait_until
from tests.training.regression import saved, train

ROOT = Path(__file__).parents[2]
# Dies once step 9's arrays are written, and before its folder gets its name.
KILLED = """
import os, pathlib, signal, sys
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
import orbax.checkpoint as ocp
from tests.training.regression import train
finalize = ocp.StandardCheckpointHandler.finalize
def dying(handler, folder):
    if folder.parent.name.startswith("9"):
        os.kill(os.getpid(), signal.SIGKILL)
    finalize(handler, folder)
ocp.StandardCheckpointHandler.finalize = dying
train(pathlib.Path(sys.argv[1]))
"""


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, train(folder)


def test_a_kill_during_a_save_resumes_from_the_one_before(unbroken, tmp_path):
    command = [*WITHOUT_TORCH, sys.executable, "-c", KILLED, tmp_path]
    assert subprocess.run(command, cwd=ROOT).returncode == -9
    assert len(list((tmp_path / "checkpoints").glob("9*tmp*"))) == 1
    assert train(tmp_path, poisoned=5) == unbroken[1]
    assert saved(tmp_path) == [6, 9, 12]


@pytest.fixture
def full_at_step_9(monkeypatch):
    finalize, proceed = ocp.StandardCheckpointHandler.finalize, threading.Event()

    def failing(handler, folder):
        if folder.parent.name.startswith("9") and proceed.wait(60):
            raise OSError(errno.ENOSPC, "No space left on device")
        finalize(handler, folder)

    monkeypatch.setattr(ocp.StandardCheckpointHandler, "finalize", failing)
    return proceed


def test_a_failed_background_save_stops_the_run(unbroken, tmp_path, monkeypatch, full_at_step_9):
    full_at_step_9.set()
    with pytest.raises(UserError, match="could not be written.*No space left"):
        train(tmp_path)
    monkeypatch.undo()
    assert train(tmp_path, poisoned=5) == unbroken[1]


def test_a_failed_save_is_raised_without_waiting_for_the_next(tmp_path, full_at_step_9):
    writer = checkpoints.Checkpoints(tmp_path, keep=1)
    writer.save(8, params=dict(x=jnp.ones(2)))
    writer.save(9, params=dict(x=jnp.ones(2)))
    writer.check()
    full_at_step_9.set()
    with pytest.raises(UserError, match="No space left"):
        wait_until(writer.check, seconds=60)
    assert checkpoints.Checkpoints(tmp_path).latest == 8


def change_a_weight(folder):
    spec = dict(driver="zarr", kvstore=dict(driver="file", path=str(folder / "params" / "kernel")))
    tensorstore.open(spec).result()[0, 0] = 0.5


DAMAGE = dict(
    a_changed_weight=change_a_weight,
    a_lost_array=lambda folder: shutil.rmtree(folder / "params" / "kernel"),
    a_lost_chunk=lambda folder: next(folder.glob("params/kernel/0*")).unlink(),
    a_lost_tree=lambda folder: shutil.rmtree(folder / "optimizer"),
    a_blank_version=lambda folder: (folder / "about" / "metadata").write_text("{}"),
    empty_files=lambda folder: [x.write_bytes(b"") for x in folder.rglob("*") if x.is_file()],
)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_newest_checkpoint_is_named_and_its_cure_works(unbroken, tmp_path, damage):
    work = shutil.copytree(unbroken[0], tmp_path / "work")
    shutil.rmtree(work / "checkpoints" / "12")
    DAMAGE[damage](work / "checkpoints" / "9")
    before = snapshot(work)
    with pytest.raises(UserError, match="9: cannot be restored.*move it away"):
        train(work)
    assert snapshot(work) == before
    (work / "checkpoints" / "9").rename(tmp_path / "damaged")
    assert train(work, poisoned=5) == unbroken[1]


@pytest.mark.parametrize("config", ["smoke", "scr4tch_smoke"])
@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("a\\b", "a backslash"),
        ("a**b/run", '"**"'),
        ("logs:", 'a name that ends in "gs:"'),
        ("a.__lock", 'a name that ends in ".__lock"'),
        ("caf\udce9", "bytes that are not UTF-8"),
    ],
)
def test_a_misread_path_is_refused_before_any_work(tmp_path, refusal, config, name, said):
    options = [f"--config={config}", f"--config.data.root={tmp_path}", "--workdir", tmp_path / name]
    assert f": has {said}, and Orbax cannot" in refusal(*options)
    assert not list(tmp_path.iterdir())


def test_the_current_folder_and_links_count_also_for_reading(tmp_path, refusal, monkeypatch):
    (odd := tmp_path / "a\\b").mkdir()
    (tmp_path / "link").symlink_to(odd)
    with pytest.raises(UserError, match="has a backslash"):
        Checkpoints(tmp_path / "link")
    monkeypatch.chdir(odd)
    assert "has a backslash" in refusal("--config=smoke")
    assert not list(odd.iterdir())


@pytest.mark.parametrize(
    "path",
    ["/hf/run", *(f"gs://bucket/{x}" for x in ["a#1", "a?", "a*", "a[1]", "a\tb", "a/../b"])],
)
def test_a_path_that_would_be_read_as_another_url_is_refused(path):
    with pytest.raises(UserError, match="Orbax cannot"):
        check_for_checkpoints(as_path(path))
