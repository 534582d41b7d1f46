import shutil

import jax
import numpy as np
import pytest

import sdm_jax
from sdm_jax.main import main
from tests.helpers import figures, flags, write_videos
from tests.models import exported, small_model


@pytest.fixture
def arguments(tmp_path):
    """The config's own backbone is on the hub, so these work only if the model's is used."""
    overrides = {
        "init_from": exported(small_model(), tmp_path / "parent"),
        "data.root": tmp_path / "data",
        "data.videos": write_videos(tmp_path / "videos", [5] * 6),
        "batch_size": 4,
        "readouts.clips": 16,
        "readouts.test_clips": 8,
    }
    return ["--config=finetune", *flags(overrides), f"--workdir={tmp_path / 'work'}"]


def test_a_run_starts_from_the_model_learns_and_resumes_without_it(arguments, tmp_path):
    parent, work = small_model(), tmp_path / "work"
    command = [*arguments, *flags(dict(steps=20, checkpoint_every=10, learning_rate=3e-3))]
    assert main(command) == 0
    first, *_, last = rows = figures(work)
    assert last["held_out_loss"] < 0.8 * first["held_out_loss"]
    shutil.rmtree(tmp_path / "parent")
    shutil.rmtree(work / "checkpoints" / "20")
    assert main(command) == 0 and figures(work) == rows

    child = sdm_jax.load(work)
    # No step of Adam moves a weight much further than the rate.
    moves = jax.tree.map(lambda a, b: np.abs(a - b).max(), child.params, parent.params)
    assert 0 < max(jax.tree.leaves(moves)) < 20 * 3e-3
    assert child.projection.digest == parent.projection.digest
    assert child.probes.keys() == {"camera", "object"}
    assert all(x.about["task"].startswith("world_") for x in child.probes.values())
    assert not child.probes["camera"].about["epipolar"]  # Its tokens are no fields.
    assert not np.array_equal(child.probes["camera"].weight, parent.probes["camera"].weight)
    card = (exported(child, tmp_path / "export") / "README.md").read_text()
    assert card.index("on ray-cast scenes") < card.index("Then fine-tuned for 20 steps")


def test_another_shape_or_an_absent_model_is_refused(arguments, refusal):
    assert "model.width: is 48, but the model" in refusal(*arguments, "--config.model.width=48")
    assert "init_from: /absent: no such folder" in refusal(*arguments, "--config.init_from=/absent")


@pytest.mark.parametrize("override", ["model.width=768", "model.pair_mixing=false"])
def test_an_override_that_equals_the_default_is_still_a_choice(arguments, refusal, override):
    said = refusal(*arguments, f"--config.{override}")
    assert override.partition("=")[0] in said and "but the model in config.init_from" in said
