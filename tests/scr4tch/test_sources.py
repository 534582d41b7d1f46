import shutil

import pytest

from sdm_jax.config import load_config
from sdm_jax.data import prepare
from sdm_jax.data.sources import leakage
from sdm_jax.errors import UserError
from sdm_jax.scr4tch import run
from tests import downloads
from tests.helpers import write_video
from tests.scr4tch.test_posed import write as write_posed


@pytest.fixture
def configured(tmp_path):
    """Makes configs whose own videos hold DAVIS, a posed sequence and a copy of that."""
    root = tmp_path / "videos"
    downloads.write_davis(root / "davis", dict(bear=2), dict(cows=8))
    write_posed(root / "posed/room", "NeRF")
    shutil.copytree(root / "posed/room/image_l", root / "copy")
    write_video(root / "mine/clip.mkv", 5, seed=0)
    data = {"data.root": str(tmp_path / "data"), "data.videos": str(root), "data.mix": "videos"}

    def config(**folders):
        tests = {f"evaluation.{key}": str(root / name) for key, name in folders.items()}
        return load_config("scr4tch_smoke", data | tests | {"data.source_fps": 8.0})

    return config


def names(config):
    return {video.name for video in run.Scr4tchRun(config).sources()[0].videos()}


def test_no_test_video_is_trained_on(configured):
    everything = names(configured())
    assert everything - names(configured(posed="posed")) == {"copy", "posed/room/image_l"}
    left_out = everything - names(configured(davis="davis"))
    assert "davis/DAVIS/JPEGImages/480p/cows" in left_out
    assert not any("JPEGImages" in x and "bear" in x for x in left_out)
    assert names(configured(posed="elsewhere")) == everything


def test_tests_that_are_named_only_after_training_are_refused(configured):
    def check(trained):
        prepare.prepare(trained, run.Scr4tchRun(trained).sources(), None)
        leakage.check_not_trained_on(trained, run.evaluation_videos(configured(posed="posed")))

    check(configured(posed="posed"))
    with pytest.raises(UserError, match="trained on 2 of the test videos"):
        check(configured())
