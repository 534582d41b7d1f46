import dataclasses
import json
import shutil

import huggingface_hub.constants
import pytest

import sdm_jax
from sdm_jax.errors import UserError
from sdm_jax.main import main
from tests.helpers import snapshot
from tests.models import exported, in_pytorch, random_model, small_model


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    return exported(small_model(), tmp_path_factory.mktemp("export") / "model")


def test_export_import_and_export_again_gives_the_same_bytes(export, tmp_path):
    for _ in range(2):  # The second replaces the first.
        assert main(["export", f"--model={export}", f"--out={tmp_path}"]) == 0
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert files == {path.name: path.read_bytes() for path in export.iterdir()}
    assert sorted(files) == ["README.md", "config.json", "model.safetensors", "modeling_sdm.py"]
    assert json.loads(files["config.json"])["image_size"] == 32
    assert sdm_jax.load(tmp_path).digest == small_model().digest


def test_the_card_gives_the_data_and_scores_and_no_file_gives_a_path(tmp_path):
    paths = dict.fromkeys(["data.root", "data.videos", "init_from"], "/home/private/a")
    model = random_model(paths | {"features.backbone": "../private/vit"})
    row = dict(task="dl3dv", metric="mse", low=0.1, high=0.9)
    figures = dict(primary=0.41, residual=0.72, mean_diff=0.83, cls_concat=0.94)
    scores = [row | dict(descriptor=name, validated=x) for name, x in figures.items()]
    exported(dataclasses.replace(model, history=model.history | dict(scores=scores)), tmp_path)
    assert not [path for path in tmp_path.iterdir() if b"private" in path.read_bytes()]
    card = (tmp_path / "README.md").read_text()
    assert "on ray-cast scenes" in card and "saw no real video" in card
    assert "| 0.41 (0.10 to 0.90) | 0.72 (0.10 to 0.90) | 0.83 (0.10 to 0.90) |" in card


def test_other_files_are_never_replaced(export, refusal, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    before = snapshot(tmp_path)
    assert "has a README.md that is not" in refusal("export", "--model", export, "--out", tmp_path)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "spoil", "said"),
    [
        ("model.safetensors", lambda x: x[:-9], "cut short"),
        ("config.json", lambda x: x.replace(b'"width": 32', b'"width": 64'), "does not match"),
        ("config.json", lambda x: x.replace(b'"format": 2', b'"format": 3'), "Upgrade sdm-jax"),
        ("config.json", lambda x: b'{"model_type": "dinov2"}', "not an SDM's"),
    ],
)
def test_a_spoiled_export_is_named(export, tmp_path, name, spoil, said):
    copy = shutil.copytree(export, tmp_path / "copy")
    (copy / name).write_bytes(spoil((copy / name).read_bytes()))
    with pytest.raises(UserError, match=said):
        sdm_jax.load(copy)


def test_a_hub_name_loads_and_a_mistyped_folder_is_not_taken_for_one(export, tmp_path, monkeypatch):
    """Through the hub's own cache, offline."""
    for owner in ("owner", "runs", "mine"):
        repository, commit = tmp_path / f"models--{owner}--sdm", "a" * 40
        shutil.copytree(export, repository / "snapshots" / commit)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    assert sdm_jax.load("owner/sdm").digest == small_model().digest
    absent = dict.fromkeys(["runs/sdm", "mine/sdm"], "no such folder. Give")
    for name, said in (absent | {"owner/other": "gave no such model"}).items():
        with pytest.raises(UserError, match=said):
            sdm_jax.load(name)


def overwrite_weights(folder, byte):
    content = bytearray((path := folder / "model.safetensors").read_bytes())
    content[-8192:-4096] = byte * 4096
    path.write_bytes(content)


@pytest.mark.parametrize("load", [sdm_jax.load, in_pytorch])
def test_overwritten_weights_are_refused(export, tmp_path, load):
    copy = shutil.copytree(export, tmp_path / "copy")
    overwrite_weights(copy, b"\0")
    with pytest.raises(ValueError, match="model.safetensors: is missing, cut short, damaged"):
        load(copy)

    config = json.loads((copy / "config.json").read_text())
    del config["sha256"]  # as in format 1, where only numbers that are not finite can be told
    (copy / "config.json").write_text(json.dumps(config))
    load(copy)
    overwrite_weights(copy, b"\xff")
    with pytest.raises(ValueError, match="damaged"):
        load(copy)
