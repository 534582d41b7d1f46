import re
import subprocess
import sys
from unittest import mock

import jax
import pytest
from absl import logging as absl
from jax._src import hardware_utils

from sdm_jax.main import main
from sdm_jax.training import run
from tests.helpers import flags, own_videos

COMMANDS = (
    "train render extract probe table evaluate embed tag similar label visualize reconstruct export"
    " plan tune bench profile"
)


def test_the_help_lists_every_command_once_with_training_first(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    text = capsys.readouterr().out
    assert re.findall(r"^  ([a-z]+) ", text, re.MULTILINE) == COMMANDS.split()
    assert "train a model:\n  train " in text


@pytest.mark.parametrize("command", COMMANDS.split())
def test_each_command_has_its_own_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: sdm {command} ")


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ({"stepz": 3}, "Did you mean steps?"),
        ({"batch_size": 6}, "6 clips do not divide over 4 devices. Give a multiple of 4"),
        ({"mesh.fsdp": 3}, "3 does not divide the number of devices, 4"),
        ({"speed.accumulate": 3}, "3 does not divide each device's 2 clips"),
        ({"profile_steps": "5,4"}, "a first and a last step"),
        ({"data.root": "gs://bucket/data"}, "a folder on a disk"),
        ({"data.feed": "frames", "features.projection": 8}, "needs the features feed"),
        ({"data.mix": "video"}, "'video' is not a source"),
        ({"features.image_size": 30}, "not a multiple of the backbone's patch size"),
        ({"features.projection": 65}, "at most 64"),
        ({"model.matching": True}, "needs the frames' brightness"),
        ({"model.matching": True, "features.brightness": 4, "model.width": 256}, "give 12 to 132"),
        ({"model.matching": True, "features.brightness": 4, "model.joint": True}, "Turn it off"),
        ({"features.brightness": 3}, "does not divide the backbone's patch size"),
        ({"features.brightness": 4, "features.projection": 16}, "leaves no room"),
        ({}, "videos: holds no videos"),
        ({"data.videos": "no such folder"}, "no such folder: is not a folder"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(tmp_path, refusal, overrides, said):
    (tmp_path / "videos").mkdir()
    arguments = flags(own_videos(tmp_path) | overrides)
    assert said in refusal("--config", "smoke", "--workdir", tmp_path / "run", *arguments)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.name != "lock"]


@pytest.fixture
def host(monkeypatch):
    """Pretends that JAX has chosen its own platform, on a host with some accelerators."""

    def pretend(gpu=False, tpus=0, platforms=None, backend=lambda: "cpu"):
        monkeypatch.setattr(hardware_utils, "has_visible_nvidia_gpu", lambda: gpu)
        monkeypatch.setattr(
            hardware_utils, "num_available_tpu_chips_and_device_id", lambda: (tpus, None)
        )
        monkeypatch.setattr("shutil.which", lambda name: name)
        monkeypatch.setattr(jax, "default_backend", backend)
        monkeypatch.setattr(run, "train", trains := mock.Mock())
        jax.config.update("jax_platforms", platforms)
        return trains

    yield pretend
    jax.config.update("jax_platforms", "cpu")


NO_DRIVER = mock.Mock(side_effect=RuntimeError("Unable to initialize backend 'cuda': no driver"))


@pytest.mark.parametrize(
    ("facts", "said"),
    [
        (dict(gpu=True), "sdm-jax[cuda]"),
        (dict(tpus=4), "sdm-jax[tpu]"),
        (dict(gpu=True, platforms="cuda,cpu"), "has an NVIDIA GPU"),
        (dict(gpu=True, backend=NO_DRIVER), "no driver"),
    ],
)
def test_an_accelerator_that_jax_cannot_use_stops_training(host, refusal, facts, said):
    trains = host(**facts)
    message = refusal("--config=smoke")
    assert said in message and "JAX_PLATFORMS=cpu" in message and not trains.called


@pytest.mark.parametrize(
    "facts", [{}, dict(gpu=True, platforms="cpu"), dict(gpu=True, backend=lambda: "gpu")]
)
def test_a_working_accelerator_or_a_chosen_cpu_trains(host, facts):
    trains = host(**facts)
    assert main(["--config=smoke"]) == 0 and trains.called


def test_absls_warnings_are_in_the_log_without_tracebacks(monkeypatch, capsys):
    def saving(*_, **__):
        absl.info("Saving")
        absl.warning("Waited %d s for a barrier", 60)
        absl.warning("[process=0] Skipping merge of OCDBT checkpoints")
        absl.error("100% lost", exc_info=OSError("no disk"))

    monkeypatch.setattr(run, "train", saving)
    assert main(["--config=smoke"]) == 0
    assert capsys.readouterr().err.splitlines() == [
        "absl warning: Waited 60 s for a barrier",
        "absl error: 100% lost (OSError: no disk)",
    ]


def test_an_unknown_config_lists_the_shipped_ones(refusal):
    said = refusal("--config", "qick")
    assert (
        "scr4tch_builtin, scr4tch_quick, scr4tch_simple, scr4tch_smoke, scr4tch_world, sdm," in said
    )


def test_the_model_and_the_step_import_no_data_or_checkpoint_library():
    program = """
import sys
import sdm_jax.backbones.vit, sdm_jax.data.batch, sdm_jax.sdm.loss
import sdm_jax.training.optimizer, sdm_jax.training.step
print({"av", "grain", "ml_collections", "orbax", "PIL", "torch"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_the_papers_config_names_every_source_that_is_absent(tmp_path, refusal):
    options = flags({"data.root": tmp_path, "data.ssv2": tmp_path / "none"})
    message = refusal("--config=sdm", *options, "--workdir", tmp_path / "w")
    for cure in ("`make kubric`", "`sdm render`", "config.data.ssv2", "config.data.dl3dv"):
        assert cure in message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("train --processes=2", "give process 0's address"),
        ("train --coordinator=127.0.0.1", "give process 0's address"),
        ("train --coordinator=127.0.0.1:1 --processes=2 --process=2", "no process 2 among 2"),
        ("extract --workers=0", "no worker 0 among 0"),
        ("plan --devices=0", "--devices: 0 is not allowed"),
        ("plan --devices=5000", "past the limit"),
        ("bench --rounds=0", "--rounds: 0 is not allowed"),
    ],
)
def test_a_bad_option_is_named(refusal, arguments, said):
    assert said in refusal(*arguments.split(), "--config=smoke")
