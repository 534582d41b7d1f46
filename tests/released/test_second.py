"""What the second release wrote opens whole, and gives the same values.

second.tar.xz was written by that release's own code, through write_second_fixtures.py.
"""

import csv
import json
import shutil
import sqlite3
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import sdm_jax
from sdm_jax.config import load_config
from sdm_jax.data import stored_cuts
from sdm_jax.data.sources import registry
from sdm_jax.data.store import Store
from sdm_jax.evaluation.labels.probe import Probe, check_replaceable
from sdm_jax.evaluation.scr4tch import report
from sdm_jax.evaluation.scr4tch.metrics import Comparison
from sdm_jax.main import main
from sdm_jax.scenes.folders import WorldClips
from sdm_jax.scr4tch import posed, trained
from sdm_jax.sdm import probe_results
from sdm_jax.tagging import shots
from tests.models import in_pytorch
from tests.scenes.kubric import fakes


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("second")
    with tarfile.open(Path(__file__).with_name("second.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def expected(unpacked, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(unpacked, tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


def test_the_run_and_its_export_are_the_same_model_with_its_readouts(expected):
    run, export, in_torch = sdm_jax.load("run"), sdm_jax.load("export"), in_pytorch(Path("export"))
    assert run.digest == export.digest == expected["digest"]
    np.testing.assert_allclose(in_torch.encode("videos/00.mkv"), expected["tokens"], atol=0.02)
    for model in (run, export, in_torch):
        camera = model.probes["camera"](np.float32(expected["tokens"][0]))
        np.testing.assert_allclose(camera, expected["camera"], atol=1e-4)
    assert [x.name for x in probe_results.restore_all(Path("run"), 6, run.digest)] == [
        "world_camera"
    ]


def test_an_export_without_its_backbone_fetches_that(expected):
    model = sdm_jax.load("small_export")
    assert model.digest == Path("small_digest.txt").read_text() and len(model.probes) == 2


def test_every_stored_video_and_rendered_clip_reads(expected):
    store = Store.open("data/features")
    tables = [store.table(x) for x in ("videos", "world", "world_probes")]
    tables.append(Store.open("scr4tch_data/square-frames").table("synthetic"))
    frames = [sum(len(x.read(i)[0]) for i in range(len(x))) for x in tables]
    assert frames == [11 * 4 + 12, 12 * 3, 20 * 3, 12 * 5]
    assert list(stored_cuts.of_table(tables[0]).values()) == [[6]]

    clips = WorldClips(Path("rendered"), "train", 8, 3, 32, 2.0)
    assert not clips.missing() and clips.read(7).frames.shape == (3, 32, 32, 3)
    (kubric,) = registry.training_sources(
        load_config("smoke", fakes.overrides("kubric_data", clips=4))
    )
    assert [len(list(x.frames(2.0, 8))) for x in kubric.videos()] == [4] * 8


def test_the_tfds_dataset_holds_the_ray_cast_clips(expected):
    (folder,) = Path("tfds").glob("*/*/1.1.0")
    config = load_config("smoke", {"data.mix": "tfds", "data.tfds.folder": str(folder)})
    videos = registry.training_sources(config)[0].videos()
    assert [(len(list(x.frames(2.0, 32))), x.held_out) for x in videos] == [
        *[(4, False)] * 4,
        (4, True),
    ]


def test_the_tagged_and_embedded_folders_are_searched_and_continued(expected, monkeypatch, capsys):
    monkeypatch.setattr(shots, "MarkedVideo", None)  # No video is read again.
    videos, table = ["videos/00.mkv", "videos/cut.mkv"], Path("tags/shots.csv").read_bytes()
    Path("tags/shots.csv").write_bytes(table.replace(b"pan_left", b"corrected"))
    assert main(["tag", *videos, "--model=export", "--out=tags"]) == 2
    Path("tags/shots.csv").write_bytes(table)
    assert main(["tag", *videos, "--model=export", "--out=tags"]) == 0
    assert Path("tags/shots.csv").read_bytes() == table
    assert len(list(Path("tags").rglob("*.jpg"))) == 3
    assert main(["embed", *videos, "--model=export", "--out=tokens", "--no-plots"]) == 0
    assert "2 were there already" in capsys.readouterr().err
    assert len(list(Path("tokens").glob("*.csv"))) == 2
    for among in ("tags", "tokens"):
        assert main(["similar", videos[0], f"--among={among}", "--json"]) == 0
        assert {x["shot"] for x in json.loads(capsys.readouterr().out)["nearest"]} == {0, 1}


def test_the_probe_of_labels_predicts_what_it_did(expected):
    probe, cache = Probe.restore(Path("probe")), sqlite3.connect("probe/descriptors.sqlite")
    described = [safetensors.numpy.load(x) for (x,) in cache.execute("SELECT arrays FROM videos")]
    cache.close()
    with Path("probe/split.csv").open(encoding="utf-8-sig") as file:
        listed = [[x["predicted"], float(x["confidence"])] for x in csv.DictReader(file)]
    assert [probe.cells(x) for x in described if "both" in x] == listed and len(listed) == 12
    check_replaceable(Path("predicted.csv"))
    check_replaceable(Path("probe/split.csv"))


def test_scr4tchs_run_export_and_cameras_open(expected):
    for folder in ("scr4tch_run", "scr4tch_export"):
        weights = jax.tree.leaves(trained.load(Path(folder)).params)
        assert [np.abs(x).sum() for x in weights] == pytest.approx(expected["scr4tch"], rel=1e-5)
    scores = json.loads(Path("scr4tch_run/scores.json").read_text())
    assert scores["format"] == report.FORMAT_VERSION and len(scores["scores"]) > 10
    assert all(x.keys() == {"data", "test", *Comparison._fields} for x in scores["scores"])
    assert posed.read(Path("scene"), 16).poses.shape == (4, 4, 4)
