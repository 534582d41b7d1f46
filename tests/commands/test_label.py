import csv
import json
import shutil

import numpy as np
import pytest

from sdm_jax.evaluation.labels import descriptors
from sdm_jax.main import main
from tests import videos
from tests.helpers import write_frames
from tests.models import exported, small_model

CLASSES = ("=dark", "light")


def frames(i):
    """Even videos are dark and odd ones light, which even a random model can tell apart."""
    blocks = np.random.default_rng(i).integers(0, 40, (4, 4, 3), np.uint8) + 200 * (i % 2)
    return [np.roll(blocks.repeat(8, 0).repeat(8, 1), t, axis=1) for t in range(3)]


def rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("labels")
    lines = ["video;label", "copy.mkv;=dark", "lossy.mp4;=dark", "broken.mp4;light"]
    for i in range(20):
        write_frames(home / f"clips/{i}.mkv", frames(i), rate=2)
        lines.append(f"{i}.mkv;{CLASSES[i % 2]}")
    shutil.copy(home / "clips/0.mkv", home / "clips/copy.mkv")
    larger = [x.repeat(2, 0).repeat(2, 1) for x in frames(0)]
    videos.write(home / "clips/lossy.mp4", larger, millis=[0, 500, 1000])
    (home / "clips/broken.mp4").write_text("no video")
    (home / "labels.csv").write_text("\n".join(lines))
    model = exported(small_model(), home / "model")
    options = [f"--labels={home}/labels.csv", f"--out={home}/probe", f"--model={model}"]
    assert main(["probe", *options]) == 2  # for the broken video
    return home


def test_the_scores_are_those_of_the_listed_test_videos_and_copies_stay_together(home):
    listed = {row["video"].rpartition("/")[2]: row for row in rows(home / "probe/split.csv")}
    copies = [listed[name] for name in ("0.mkv", "copy.mkv", "lossy.mp4")]
    assert len({(row["split"], row["group"]) for row in copies}) == 1
    assert len(listed) == 22 and len({row["group"] for row in listed.values()}) == 20
    report = json.loads((home / "probe/scores.json").read_text())
    right = [row["label"] == row["predicted"] for row in listed.values() if row["split"] == "test"]
    assert report["tested_on"] == len(right) == 4
    assert report["scores"][report["chosen"]]["test"] == 100 * np.mean(right)
    assert report["scores"]["mean_concat"]["test"] == 100
    assert report["scores"]["mean_concat"]["low"] == pytest.approx(100 * 4 / (4 + 1.96**2), abs=0.1)
    assert report["scores"]["constant"]["test"] == 50


def test_the_probe_labels_new_videos_and_resumes(home, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for i in (30, 31):
        write_frames(tmp_path / f"={i}.mkv", frames(i), rate=2)
    command = ["label", ".", f"--probe={home}/probe", "--out=new/out.csv"]

    def stopped_after_one(outcomes, *_, **__):
        yield next(outcomes)
        outcomes.close()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(descriptors, "tqdm", stopped_after_one)
        assert main(command) == 130
    assert main(command) == 0 and "1/1" in capsys.readouterr().err
    found = rows(tmp_path / "new/out.csv")
    named = [(row["video"], row["predicted"]) for row in found]
    assert named == [("./=30.mkv", "'=dark"), ("./=31.mkv", "light")]
    assert all(0.5 < float(row["confidence"]) < 1 for row in found)
    assert {path.name for path in (tmp_path / "new").iterdir()} == {"out.csv", ".sdm-written"}

    out = tmp_path / "new/out.csv"
    out.write_bytes(corrected := out.read_bytes().replace(b"light", b"dark"))
    assert main(command) == 2 and out.read_bytes() == corrected


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (dict(digest="0" * 16), "when its digest was 0000"),
        (dict(format=2), "format 2 is newer"),
        (dict(weights=[[1, 2]]), "is damaged"),
        (dict(classes=["one"]), "is damaged"),
    ],
)
def test_a_probe_that_does_not_fit_is_refused(home, tmp_path, refusal, change, said):
    fields = json.loads((home / "probe/probe.json").read_text()) | change
    (tmp_path / "probe.json").write_text(json.dumps(fields))
    assert said in refusal("label", home / "clips", "--probe", tmp_path, "--out", tmp_path / "o")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("probe", "either --config, or both"),
        ("probe --labels labels.csv", "either --config, or both"),
        ("probe --labels labels.csv --out o --config smoke", "--config does not go with --labels"),
        ("probe --config smoke --model model", "--model does not go with --config"),
        ("probe --labels probe/split.csv --label-column label --out probe", "would be replaced"),
        ("label clips --probe probe --out labels.csv", "is not ours"),
        ("label clips --probe clips --out o.csv", "Give --probe the folder"),
    ],
)
def test_a_mistaken_command_is_refused(home, refusal, monkeypatch, arguments, said):
    monkeypatch.chdir(home)
    assert said in refusal(*arguments.split())
