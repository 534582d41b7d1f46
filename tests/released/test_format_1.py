"""What the first release wrote opens, gives the same values, and can be continued.

format_1.tar.gz was written by that release's own code, through write_fixtures.py.
"""

import copy
import functools
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import sdm_jax
from sdm_jax.errors import UserError
from sdm_jax.main import main
from sdm_jax.scr4tch import trained
from sdm_jax.tagging import shots
from sdm_jax.training.workdir import read_record
from tests.helpers import figures, snapshot
from tests.models import in_pytorch
from tests.released.write_fixtures import SCR4TCH, SDM


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format_1.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def expected(name):
    return np.load("expected.npz")[name]


def edit_record(run, change):
    change(record := json.loads(Path(run, "run.json").read_text()))
    Path(run, "run.json").write_text(json.dumps(record))


def assert_same_metrics(rows, released):
    assert [row.keys() for row in rows] == [row.keys() for row in released]
    for row, theirs in zip(rows, released, strict=True):
        assert row == pytest.approx(theirs, rel=2e-3, abs=1e-6)


def test_the_run_and_the_export_give_the_same_tokens_and_have_their_probes():
    run, export = sdm_jax.load("run"), sdm_jax.load("export")
    assert run.digest == export.digest
    for model in (run, export, in_pytorch(Path("export"))):
        assert model.probes.keys() == {"camera", "object"}
        np.testing.assert_allclose(model.encode("videos/00.mkv"), expected("tokens"), atol=1e-4)


def test_the_run_resumes_from_its_store_and_rendered_clips():
    rows, data = figures(Path("run")), snapshot(Path("data"))
    shutil.rmtree("run/checkpoints/12")
    assert main(SDM) == 0 and data.items() <= snapshot(Path("data")).items()
    assert_same_metrics(figures(Path("run")), rows)
    # Its probes have no digest, so nothing could show that they hold for the new weights.
    assert not sdm_jax.load("run").probes


def test_the_embedding_folder_is_searched_and_continued(monkeypatch, capsys):
    assert main(["similar", "videos/00.mkv", "--among=tokens", "--keep-missing", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["nearest"]) == 2
    opened, read = [], shots.MarkedVideo
    monkeypatch.setattr(
        shots, "MarkedVideo", lambda x, *a, **k: opened.append(x) or read(x, *a, **k)
    )
    assert main(["embed", "videos", "--model=export", "--out=tokens", "--no-plots"]) == 0
    assert len(list(Path("tokens").glob("*.png"))) == 3  # The plots that it had are kept.
    assert [x.name for x in opened] == ["03.mkv", "04.mkv", "05.mkv"]
    assert len(list(Path("tokens").glob("*.npz"))) == 6
    np.testing.assert_allclose(
        np.load("tokens/00.npz")["primary"], expected("tokens")[0], atol=1e-5
    )

    edit_record("run", lambda x: x["config"]["model"].update(heads=1))
    assert main(["embed", "videos", "--model=run", "--out=tokens"]) == 2
    assert "from another model" in capsys.readouterr().err


def test_the_scr4tch_run_gives_the_same_scene_and_resumes():
    frames, _ = sdm_jax.read_video("videos/00.mkv", size=16)
    scene = trained.load(Path("scr4tch_run")).infer(frames[:3])
    np.testing.assert_allclose(scene.latents.cameras, expected("cameras"), atol=1e-4)
    np.testing.assert_allclose(scene.masks, expected("masks"), atol=1e-4)
    rows = figures(Path("scr4tch_run"))
    shutil.rmtree("scr4tch_run/checkpoints/6")
    assert main(SCR4TCH) == 0
    assert_same_metrics(figures(Path("scr4tch_run")), rows)


def test_a_setting_that_changes_the_tokens_changes_the_digest():
    before = sdm_jax.load("run")
    edit_record("run", lambda x: x["config"]["model"].update(heads=1))
    after = sdm_jax.load("run")
    assert after.digest != before.digest
    assert not np.allclose(after.encode("videos/00.mkv"), expected("tokens"), atol=1e-4)


@pytest.mark.parametrize(("run", "model"), [("run", "sdm"), ("scr4tch_run", "scr4tch")])
def test_a_record_that_lacks_a_field_is_named(run, model):
    whole = json.loads(Path(run, "run.json").read_text())
    groups = [f"config.{name}" for name, x in whole["config"].items() if isinstance(x, dict)]
    keys = [*whole.keys() - {"parent"}, *groups, "config.model.heads", "config.features.fps"]
    keys += ["features.backbone", "config.features.backbone"] if model == "sdm" else []
    for key in [*keys, "data.synthetic.share"]:
        *parents, name = key.split(".")
        record = copy.deepcopy(whole)
        del functools.reduce(dict.get, parents, record)[name]
        Path(run, "run.json").write_text(json.dumps(record))
        with pytest.raises(UserError, match="run.json: .*Restore"):
            read_record(Path(run), model)
