"""The models that come with the package. Their backbone is downloaded at first use."""

import csv
import json
import shutil

import huggingface_hub.constants
import numpy as np
import pytest

import sdm_jax
from sdm_jax.config import load_config
from sdm_jax.errors import UserError
from sdm_jax.layers.grid import UNIT
from sdm_jax.main import main
from sdm_jax.sdm.exports import EXPORTED_KEYS
from sdm_jax.sdm.loading import PACKAGED
from sdm_jax.sdm.model import SDM
from sdm_jax.tagging import shots
from tests.helpers import write_frames, write_video
from tests.models import exported, in_pytorch
from tests.pictures import clouds, filmed, with_mover


@pytest.fixture(scope="module")
def model():
    return sdm_jax.load()


def read(model, frames):
    motion = model.encode(frames)
    return model.probes["camera"](motion.primary), model.probes["object"](motion.residual)


def named(camera):
    """A step aside and a turn look alike before a flat picture, so they count together."""
    right, down, forward, yaw, pitch, _ = camera
    across, up = right + np.radians(yaw), np.radians(pitch) - down
    shown = {
        "right": across,
        "left": -across,
        "up": up,
        "down": -up,
        "in": forward,
        "out": -forward,
    }
    return max(shown, key=shown.get) if camera.any() else "still"


@pytest.mark.parametrize("speed", [0.01, 0.05, 0.15])
def test_it_tells_all_seven_moves_of_the_camera(model, speed):
    moves = {"right": (1, 0, 0), "left": (-1, 0, 0), "up": (0, -1, 0), "down": (0, 1, 0)}
    for name, move in (moves | {"in": (0, 0, 1), "out": (0, 0, -1), "still": (0, 0, 0)}).items():
        camera, mover = read(model, filmed(*speed * np.array(move)))
        assert list(map(named, camera)) == [name] * 2
        assert np.abs(mover[:, :2]).max() < 0.005


def test_a_mover_is_told_from_the_camera(model):
    camera, mover = read(model, with_mover(filmed(), right=-12, down=8))
    assert not camera.any()
    np.testing.assert_allclose(mover[:, :2], [[-12 / 320, 8 / 320]] * 2, atol=0.012)
    # The camera follows it, so it stands still in the frame.
    followed = with_mover(filmed(right=0.05), right=0, down=0)
    camera, mover = read(model, followed)
    assert list(map(named, camera)) == ["right"] * 2
    steps = UNIT * model.encode(followed).residual[:, [0, 3]]
    np.testing.assert_allclose(steps, [[0.05, 0]] * 2, atol=0.003)
    # The readout keeps the direction. It shrinks a step that might be parallax, by about half.
    assert (np.abs(mover[:, 1]) < 0.003).all() and (np.abs(mover[:, 0] - 0.04) < 0.02).all()


def test_noise_and_blank_frames_are_no_motion(model):
    noisy = filmed(frames=5) + np.random.default_rng(0).normal(0, 4, (5, 240, 320, 3))
    for frames in (noisy.clip(0, 255).astype(np.uint8), np.zeros((3, 9, 9, 3), np.uint8)):
        camera, mover = read(model, frames)
        assert not camera.any() and np.abs(mover).max() < 0.005


def test_noise_is_unknown_and_has_no_numbers_and_a_fast_pan_is_read_in_steps(model, tmp_path):
    noise = np.random.default_rng(0).normal(12, 6, (4, 90, 160, 1)).clip(0).repeat(3, axis=-1)
    dark = write_frames(tmp_path / "dark.mkv", noise.astype(np.uint8), 3)
    # It moves by 0.6 of its width between two of the model's frames.
    scene = (128 + 50 * clouds(512)[:120, :, None]).clip(0, 255).astype(np.uint8).repeat(3, axis=-1)
    fast = write_frames(
        tmp_path / "fast.mkv", [scene[:, x : x + 160] for x in range(0, 200, 12)], 24
    )
    read = list(shots.read_videos(model, map(shots.Video, [dark, fast])))
    (unknown,), (pan,) = (shots.rows_of(model, x) for x in read)
    assert (unknown["camera"], unknown["objects"], unknown["pan"]) == ("unknown", "unknown", None)
    assert np.isnan(model.motions(read[0].arrays)["camera"]).all()
    assert (read[1].arrays["steps"] > 1).all()
    assert (pan["moves"], pan["objects"], pan["steadiness"]) == ("pan_right", "still", "smooth")
    assert pan["pan"] == pytest.approx(1.8, rel=0.02)


def test_a_followed_mover_is_tracked_and_a_caption_is_no_mover(model, tmp_path):
    pan = filmed(right=0.04, frames=4)
    captioned = pan.copy()
    captioned[:, 200:220, 60:260] = 255 * (clouds(256)[:20, :200, None] > 0)
    clips = dict(followed=with_mover(pan, 0, 0), captioned=captioned)
    found = [model.tag(write_frames(tmp_path / f"{x}.mkv", clips[x], 3))[0] for x in clips]
    assert [(x["camera"], x["objects"], x["tracking"]) for x in found] == [
        ("pan_right", "moving", True),
        ("pan_right", "still", False),
    ]


def test_pytorch_gives_the_same_tokens_and_motion(model, tmp_path):
    frames, theirs = (
        with_mover(filmed(0.03, 0.01, 0.02), 9, 5),
        in_pytorch(exported(model, tmp_path)),
    )
    barred = np.pad(frames, [(0, 0), (0, 0), (53, 53), (0, 0)])
    np.testing.assert_array_equal(model.encode(barred), model.encode(frames))
    tokens = theirs.encode(barred)
    np.testing.assert_allclose(tokens, model.encode(frames), atol=5e-3)
    np.testing.assert_allclose(
        theirs.probes["camera"](tokens.primary), read(model, frames)[0], atol=0.02
    )


def test_a_bfloat16_backbone_gives_nearly_the_same_motion(model):
    frames = with_mover(filmed(0.03, -0.01), right=-12, down=8)
    exact, rounded = (np.hstack(read(x, frames)) for x in (model, model.with_dtype("bfloat16")))
    # The largest values are rotations of about 0.6 degrees.
    assert 0 < np.abs(rounded - exact).max() < 0.05 * np.abs(exact).max()
    with pytest.raises(UserError, match="'float16' is not allowed"):
        model.with_dtype("float16")


def test_embed_needs_no_model_and_marks_columns_near_chance(tmp_path, refusal):
    assert main(["embed", str(write_video(tmp_path / "a.mkv", 3, 0)), f"--out={tmp_path}/out"]) == 0
    rows = list(csv.DictReader((tmp_path / "out/a.motion.csv").read_text("utf-8-sig").splitlines()))
    probes = json.loads((tmp_path / "out/embedding.json").read_text())["probes"]
    columns = [column for probe in probes.values() for column in probe["columns"]]
    assert (
        list(rows[0])[3:] == [*(x["name"] for x in columns), "cut", "readable"]
        and len(columns) == 9
    )
    assert all(x["near_chance"] == (x["mse"] > 0.8) for x in columns)
    again = ("embed", tmp_path / "a.mkv", f"--out={tmp_path}/out", "--dtype=bfloat16")
    assert "was made with --dtype float32" in refusal(*again)


def test_the_papers_architecture_tells_which_way_the_camera_turns():
    small = sdm_jax.load("small")
    assert type(small.model) is SDM and small.config.features.brightness == 0
    for name, move in dict(right=(1, 0), left=(-1, 0), up=(0, -1), down=(0, 1)).items():
        camera, _ = read(small, filmed(*0.05 * np.array(move)))
        assert named(camera.mean(axis=0)) == name


@pytest.mark.parametrize("name", PACKAGED)
def test_each_is_small_and_was_trained_by_its_shipped_config_on_rendered_scenes(name):
    model = sdm_jax.load(name)
    assert sum(path.stat().st_size for path in PACKAGED[name].iterdir()) < 10e6
    config, trained = (json.loads(x.to_json()) for x in (load_config(name), model.config))
    assert {key: trained[key] for key in EXPORTED_KEYS} == {
        key: config[key] for key in EXPORTED_KEYS
    }
    assert model.history["data"] == dict(world="1") and model.step == config["steps"]


def test_an_absent_or_another_backbone_is_named(tmp_path, monkeypatch):
    copy = shutil.copytree(PACKAGED["builtin"], tmp_path / "copy")
    about = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(about | dict(backbone_digest="0")))
    with pytest.raises(UserError, match="not the backbone that the model was trained with"):
        sdm_jax.load(copy)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="Run `hf download facebook/dinov2-small config.json"):
        sdm_jax.load()
