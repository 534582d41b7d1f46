"""The library runs offline here, and writes what it would send into a file."""

import json
import struct
import sys

import pytest
import wandb
from ml_collections import ConfigDict
from wandb.proto.wandb_internal_pb2 import Record

from sdm_jax.errors import UserError
from sdm_jax.training import metrics
from tests.training.regression import train

BLOCK, HEADER = 32_768, 7  # The file is a LevelDB log, after a header of its own.


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for folder in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(tmp_path / "home"))
    yield
    wandb.teardown()


def records(path):
    data, at, parts = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        parts, at = parts + data[at + HEADER : at + HEADER + size], at + HEADER + size
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(parts)
            parts = b""
        at += -at % BLOCK if -at % BLOCK < HEADER else 0


def test_a_resumed_run_sends_its_rows_to_the_same_run(tmp_path):
    train(tmp_path / "mine", overrides=dict(wandb="team/motion", steps=6))
    logged = train(tmp_path / "mine", overrides=dict(wandb="team/motion"))
    sent = [x for path in sorted(tmp_path.rglob("*.wandb")) for x in records(path)]
    runs = {
        (x.run.entity, x.run.project, x.run.display_name, x.run.run_id)
        for x in sent
        if x.HasField("run")
    }
    assert runs == {
        (
            "team",
            "motion",
            f"{tmp_path.name}/mine",
            (tmp_path / "mine" / "wandb_id.txt").read_text(),
        )
    }
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in x.history.item}
        for x in sent
        if x.HasField("history")
    ]
    assert [(row["_step"], row["loss"]) for row in rows] == logged
    assert "held_out_loss" in rows[-1]


def test_the_files_of_a_run_in_a_bucket_end_up_there(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "in_bucket", lambda _: True)
    monkeypatch.setattr(metrics.tempfile, "gettempdir", lambda: str(tmp_path))
    log = metrics.WandbLog(ConfigDict(dict(wandb="motion")), tmp_path / "bucket")
    log.write(3, dict(loss=0.5))
    log.close()
    (path,) = (tmp_path / "bucket/wandb").glob("*/*.wandb")
    assert sum(x.HasField("history") for x in records(path)) == 1
    assert any(x.HasField("exit") for x in records(path))


def test_a_name_that_the_library_refuses_gives_one_message(tmp_path):
    with pytest.raises(UserError, match="config.wandb: cannot start a run"):
        train(tmp_path, overrides=dict(wandb="what?"))


def test_without_the_library_the_run_is_refused_before_any_work(tmp_path, monkeypatch, refusal):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "sdm-jax[wandb]" in refusal("--config=smoke", "--config.wandb=motion")
    assert not list(tmp_path.iterdir())
