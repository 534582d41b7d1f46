import json
import logging
import shutil
import signal
import struct
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from tensorboardX.proto.event_pb2 import Event

from sdm_jax.errors import UserError
from sdm_jax.training import loop
from sdm_jax.training.metrics import read_metrics
from tests.training.regression import Regression, saved, train


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize(
    ("step", "poison", "said"),
    [(7, np.nan, "is nan"), (9, np.nan, "is nan"), (9, 0, "gradient_norm is nan")],
)
def test_a_non_finite_step_stops_the_run_at_its_last_good_checkpoint(
    tmp_path, optimizer, step, poison, said
):
    with pytest.raises(UserError, match=f"{said} at step {step}. The checkpoint of step 6 is kept"):
        train(tmp_path / "a", optimizer=optimizer, poisoned=step, poison=poison)
    assert saved(tmp_path / "a") == [3, 6]
    with (tmp_path / "a" / "metrics.jsonl").open("a") as file:
        file.write('\n{"step": 10, "lo')
    assert train(tmp_path / "a", optimizer=optimizer) == train(tmp_path / "b", optimizer=optimizer)
    assert saved(tmp_path / "a") == [6, 9, 12]


@pytest.mark.parametrize("name", ["run", "run [2]", "why?*", "é 100% #1 {a}", "a:b\n'\"|&;"])
def test_a_sharded_checkpoint_restores_on_another_mesh(tmp_path, name):
    unbroken = train(tmp_path / name, fsdp=4)
    shutil.rmtree(tmp_path / name / "checkpoints" / "12")
    train(tmp_path / name, fsdp=1, poisoned=2)  # Starting again would meet the poison.
    np.testing.assert_allclose(train(tmp_path / name), unbroken, rtol=1e-5)
    assert saved(tmp_path / name) == [6, 9, 12]


def test_a_damaged_or_newer_checkpoint_is_named_and_kept(tmp_path):
    train(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints" / "12")
    newest, rows = tmp_path / "checkpoints" / "9", read_metrics(tmp_path)
    for path in newest.glob("params/kernel/0*"):
        path.write_bytes(b"")
    with pytest.raises(UserError, match="9: cannot be restored.*move it away"):
        train(tmp_path)
    (newest / "about" / "metadata").write_text(json.dumps(dict(format=2)))
    with pytest.raises(UserError, match="format 2 is newer"):
        train(tmp_path)
    assert saved(tmp_path) == [6, 9] and read_metrics(tmp_path) == rows


def test_tensorboard_gets_what_the_metrics_file_does(tmp_path):
    train(tmp_path)
    (path,) = (tmp_path / "tensorboard").iterdir()
    data, found = path.read_bytes(), {}
    while data:  # A record is a length, a checksum, an event and a checksum.
        (size,) = struct.unpack("<Q", data[:8])
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        found |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
    rows = read_metrics(tmp_path)
    expected = {(row["step"], k): v for row in rows for k, v in row.items() if k != "step"}
    assert found == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("step", [5, 12])
def test_sigterm_is_reported_once_its_checkpoint_is_whole(tmp_path, monkeypatch, step):
    batches, said = Regression.batches, []

    def interrupted(task, steps):
        for i, batch in zip(steps, batches(task, steps), strict=True):
            if i + 1 == step:
                signal.raise_signal(signal.SIGTERM)
            yield batch

    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append((record.getMessage(), saved(tmp_path)))
    monkeypatch.setattr(loop.log, "handlers", [handler])
    monkeypatch.setattr(Regression, "batches", interrupted)
    train(tmp_path)
    message = (
        f"Stopped by SIGTERM at step 5 of 12, which is saved in {tmp_path}. The run is not "
        "finished: the same command resumes it."
    )
    assert said == ([(message, [3, 5])] if step == 5 else [])


NO_MEMORY = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes."


@pytest.mark.parametrize("kind", [ValueError, jax.errors.JaxRuntimeError])
def test_a_full_device_gets_advice_whichever_error_reports_it(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(Regression, "evaluate", mock.Mock(side_effect=kind(NO_MEMORY)))
    with pytest.raises(UserError, match="out of memory .*9 bytes.*config.speed.accumulate"):
        train(tmp_path)


def test_a_checkpoint_that_does_not_fit_is_not_called_damaged(tmp_path, monkeypatch):
    train(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints" / "12")
    failing = mock.Mock(side_effect=ValueError(NO_MEMORY))
    monkeypatch.setattr(ocp.CheckpointManager, "restore", failing)
    with pytest.raises(UserError, match="^A device is out of memory"):
        train(tmp_path)


def test_a_full_disk_is_not_called_a_full_device(tmp_path, monkeypatch):
    failing = mock.Mock(side_effect=ValueError("RESOURCE_EXHAUSTED: No space left on device"))
    monkeypatch.setattr(ocp.CheckpointManager, "save", failing)
    with pytest.raises(UserError, match="^[^(]*could not be written"):
        train(tmp_path)
