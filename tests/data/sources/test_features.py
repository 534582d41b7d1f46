"""The arrays come from transformers, as a user's would."""

import functools
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from sdm_jax.backbones.loading import load_backbone
from sdm_jax.config import load_config
from sdm_jax.data import prepare
from sdm_jax.data.shares import shares
from sdm_jax.errors import UserError
from sdm_jax.main import main
from tests.helpers import flags, prepared, write_frames

NAMES = ["a", "sub/B b.1", "café", "d"]  # Only the first two have a video.
RATE, FRAMES = 4, 12  # The videos have twice the rate of the smoke config.


def footage(seed):
    image = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
    image = image.repeat(4, axis=0).repeat(4, axis=1)
    return np.stack([np.roll(image, 3 * t, axis=1) for t in range(FRAMES)])


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    """A tiny DINOv2's folder, and a function from frames to its three blocks' outputs."""
    torch.manual_seed(0)
    shape = dict(hidden_size=32, num_hidden_layers=3, num_attention_heads=2, num_register_tokens=4)
    config = transformers.Dinov2WithRegistersConfig(patch_size=8, image_size=32, **shape)
    model = transformers.Dinov2WithRegistersModel(config).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.add_(0.2 * torch.randn_like(weight))
    model.save_pretrained(folder := tmp_path_factory.mktemp("vit"))

    def run(frames, final_norm=False):
        pixels = (frames / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        output = model(torch.tensor(pixels).float().permute(0, 3, 1, 2), output_hidden_states=True)
        states = torch.stack(output.hidden_states[1:], dim=1)  # [T, 3, 21, 32]
        return (model.layernorm(states) if final_norm else states).numpy()

    return folder, run


@functools.cache
def compiled_once(name, brightness):
    return load_backbone(name, (1, 2)).with_brightness(brightness)


@pytest.fixture
def saved(vit, tmp_path, monkeypatch):
    """Saves an array of each video, and returns the overrides that train on blocks 1 and 2."""
    monkeypatch.setattr(
        prepare, "open_backbone", lambda x: compiled_once(str(vit[0]), x.features.brightness)
    )

    def save(extract=lambda run, x: run(x[::2]), write=None):
        for seed, name in enumerate(NAMES):
            path = tmp_path / "arrays" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            array = extract(vit[1], footage(seed))
            write(array, path) if write else np.save(f"{path}.npy", array)
            if seed < 2:
                write_frames(path.with_name(f"{path.name}.MKV"), footage(seed), RATE)
        paths = {"data.root": "data", "data.features": "arrays"}
        features = {"features.backbone": str(vit[0]), "features.blocks": (1, 2)}
        return {k: str(tmp_path / x) for k, x in paths.items()} | features | {"data.mix": ""}

    return save


def as_bfloat16_blocks(array, path):
    tensors = {f"block{9 + i}": torch.tensor(array[:, i]).bfloat16() for i in range(3)}
    safetensors.torch.save_file(tensors | dict(times=torch.arange(6)), f"{path}.SafeTensors")


def side_by_side(states):
    return np.concatenate([states[:, 1], states[:, 2]], axis=-1)


def as_maps(states):
    return side_by_side(states)[:, 5:].reshape(-1, 4, 4, 64).transpose(0, 3, 1, 2)


@pytest.mark.parametrize(
    ("extract", "write", "options"),
    [
        (lambda run, x: side_by_side(run(x[::2])), None, {}),
        (lambda run, x: as_maps(run(x[::2], final_norm=True)).astype(np.float16), None, {}),
        (lambda run, x: run(x[::2]).swapaxes(0, 1).astype(">f8"), None, {}),
        (lambda run, x: run(x[::2]), as_bfloat16_blocks, {}),
        (lambda run, x: run(x), None, {"data.features_fps": 4.0}),
    ],
)
def test_the_store_holds_what_the_backbone_gives(vit, saved, extract, write, options):
    table = prepared(saved(extract, write) | options)[1].table("features")
    assert len(table) == 4 and table.held_out.sum() == 2
    for row, name in enumerate(table.names):
        frames = footage(NAMES.index(name.rpartition(".")[0]))[::2]
        states = torch.nn.functional.layer_norm(torch.tensor(vit[1](frames)), (32,)).numpy()
        codes, scales = table.read(row)
        np.testing.assert_allclose(codes * scales[:, None], side_by_side(states)[:, 5:], atol=0.04)


def test_frames_may_be_picked_a_little_later_than_ours(saved):
    assert prepared(saved(lambda run, x: run(x[1::2])))[1].table("features").frames.min() == 6


@pytest.mark.parametrize(
    ("extract", "options", "cause"),
    [
        (lambda run, x: run(x[::2])[:, :2], {}, r"differs by .* blocks \[1, 2\]"),
        (lambda run, x: run(x[::2, ..., ::-1]), {}, "differs by .* RGB frames"),
        (lambda run, x: run(x[:6]), {}, "differs by .* steady 2 fps"),
        (lambda run, x: run(x), {}, "has 12 frames, but the 2.8 s .* give 6 at 2 fps"),
        (lambda run, x: run(x[::2, :24, :24]), {}, "16 or 17 or 21 tokens, 64 channels"),
        (lambda run, x: run(x[::2])[:, 2, 0], {}, r"has shape \[6, 32\]"),
        (lambda run, x: run(x[::2]).astype(np.int8), {}, "holds int8"),
        (lambda run, x: run(x[::2]), {"features.brightness": 4}, "lacks the 16 brightness"),
        (lambda run, x: run(x[::2]), {"data.feed": "frames"}, "needs the features feed"),
        (lambda run, x: run(x[::2]), {"data.features_fps": 1.0}, "frames would repeat"),
    ],
)
def test_other_features_are_refused_and_nothing_is_stored(saved, tmp_path, extract, options, cause):
    with pytest.raises(UserError, match=cause):
        prepared(saved(extract) | options)
    assert not (tmp_path / "data").exists()


def test_a_video_is_needed_and_may_lie_elsewhere(saved, tmp_path):
    overrides = saved()
    (tmp_path / "arrays" / "a.MKV").unlink()
    (tmp_path / "elsewhere").mkdir()
    shutil.move(tmp_path / "arrays" / "sub" / "B b.1.MKV", tmp_path / "elsewhere" / "b B.1.mkv")
    with pytest.raises(UserError, match=r"no video with an array's name, such as a\.mp4"):
        prepared(overrides)
    prepared(overrides | {"data.features_videos": str(tmp_path / "elsewhere")})


def test_each_bad_file_is_named_and_the_others_are_stored(vit, saved, tmp_path, capsys):
    overrides, folder = saved(), tmp_path / "arrays"
    good = np.load(folder / "d.npy")
    bad = {
        "frame 5 holds NaN": np.concatenate([good[:5], good[5:] * np.nan]),
        "another scale": vit[1](footage(9)[::2], final_norm=True),
        "are padding": np.concatenate([good, 0 * good]),
        "has shape [6, 3, 20, 32]": good[:, :, 1:],
        "is empty": good[:0],
        "Python objects": np.array([{}]),
    }
    for i, array in enumerate(bad.values()):
        np.save(folder / f"bad{i}.npy", array)
    (folder / "bad6.npy").write_bytes((folder / "d.npy").read_bytes()[:-9])
    (folder / "bad7.safetensors").write_bytes(b"")
    (folder / "bad8.npy").write_bytes((folder / "d.npy").read_bytes().replace(b"}", b"(", 1))
    assert main(["extract", "--config=smoke", *flags(overrides)]) == 2
    lines = [x for x in capsys.readouterr().err.splitlines() if x.startswith("Skipped")]
    for i, (line, cause) in enumerate(zip(lines, [*bad, *["cannot be read"] * 3], strict=True)):
        assert f"bad{i}." in line and cause in line
    assert len(prepared(overrides)[1].table("features")) == 4


def test_the_projection_is_the_one_that_the_videos_would_give(vit, saved):
    overrides = saved(lambda run, x: run(x[::2], final_norm=True)) | {"features.projection": 24}
    store = prepared(overrides)[1]
    table, backbone, training = store.table("features"), compiled_once(str(vit[0]), 0), []
    for row, name in enumerate(table.names):
        codes, scales = table.read(row)
        features = store.projection(backbone(footage(NAMES.index(name[:-4]))[::2]))
        np.testing.assert_allclose(codes * scales[:, None], features, atol=0.05)
        training += [] if table.held_out[row] else [*np.reshape(features, (-1, 24))]
    covariance = np.cov(training, rowvar=False, bias=True)
    np.testing.assert_allclose(covariance, np.diag(np.diag(covariance)), atol=1e-3)


def test_brightness_samples_are_kept_and_checked(vit, saved):
    backbone, options = compiled_once(str(vit[0]), 2), {"features.brightness": 2}
    with pytest.raises(UserError, match="differs by"):
        prepared(saved(lambda _, x: backbone(x[::2]) * np.repeat([1, 9], [64, 4])) | options)
    store = prepared(saved(lambda _, x: backbone(x[::2])) | options)[1]
    codes, scales = store.table("features").read(0)
    np.testing.assert_allclose(codes * scales[:, None], backbone(footage(0)[::2]), atol=0.04)


def test_own_videos_and_features_share_half_of_a_batch():
    config = load_config("smoke", {"data.videos": "a", "data.features": "b"})
    assert shares(config) == dict(synthetic=0.5, videos=0.25, features=0.25)
