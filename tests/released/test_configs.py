"""What the first release wrote, and the configs written for it, still work."""

import json
import shutil

import numpy as np

import sdm_jax
from sdm_jax.config import add_later_keys, load_config
from sdm_jax.main import main
from sdm_jax.sdm.rules import LATER_KEYS
from tests.helpers import figures
from tests.models import exported, in_pytorch, small_model
from tests.pictures import filmed

RELEASED = {"data.skip_cuts": False, "data.skip_repeats": False}


def as_released(config):
    for key in LATER_KEYS:
        group, _, name = key.rpartition(".")
        (config.get(group, {}) if group else config).pop(name, None)
    return config


def edit(path, change):
    change(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))


def test_a_config_that_lists_every_released_key_itself_loads(tmp_path):
    values = as_released(load_config("smoke").to_dict())
    program = (
        f"import ml_collections\nget_config = lambda: ml_collections.ConfigDict({values}).lock()"
    )
    (tmp_path / "mine.py").write_text(program)
    assert load_config(tmp_path / "mine.py").to_dict() == load_config("smoke", RELEASED).to_dict()


def test_a_released_config_keeps_the_first_weights_that_it_had():
    add_later_keys(values := as_released(load_config("sdm").to_dict()))
    assert values["initialisation"] == dict(head_gain=1, priors=False)


def test_a_run_and_its_store_load_and_resume_but_take_no_new_option(smoke_run, refusal):
    work, command = smoke_run.work, smoke_run.arguments
    rows, digest = figures(work), sdm_jax.load(work).digest
    edit(
        work / "run.json",
        lambda x: (as_released(x["config"]), x.pop("had_readouts"), x.pop("settings")),
    )
    assert sdm_jax.load(work).digest == digest
    shutil.rmtree(work / "checkpoints" / "12")
    assert "model.warping=False, not True" in refusal(*command, "--config.model.warping=true")
    assert main([*command, "--config.initialisation.head_gain=0.5"]) == 0 and figures(work) == rows
    assert sdm_jax.load(work).config.initialisation.head_gain == 1


def test_an_export_of_format_1_opens_in_jax_and_in_pytorch(tmp_path):
    def to_format_1(about):
        as_released(about["training"]["config"])
        about["backbone"].pop("brightness")
        about["format"] = 1

    edit(exported(small_model(), tmp_path) / "config.json", to_format_1)
    model = sdm_jax.load(tmp_path)
    assert model.digest == small_model().digest and model.probes.keys() == {"camera", "object"}
    np.testing.assert_allclose(
        in_pytorch(tmp_path).encode(filmed()), model.encode(filmed()), atol=1e-4
    )
