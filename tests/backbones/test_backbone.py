"""The Backbone object and the names it is loaded by, with no network."""

import dataclasses
import functools
import http.server
import threading
from unittest import mock

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from sdm_jax.backbones.backbone import CHUNK, FORMAT_VERSION, Backbone
from sdm_jax.backbones.loading import load_backbone
from sdm_jax.errors import UserError

FRAMES = np.random.default_rng(0).integers(0, 256, (CHUNK + 3, 16, 24, 3), np.uint8)


@pytest.fixture(scope="module")
def backbone():
    return load_backbone("random")


def test_features_depend_on_the_picture(backbone):
    features = backbone(FRAMES)
    assert (features.shape, features.dtype) == ((len(FRAMES), 6, backbone.channels), np.float32)
    assert np.mean((features[0] - features[1]) ** 2) > 0.1


def test_chunks_change_nothing(backbone):
    patches, cls = jax.jit(backbone.apply)(backbone.params, FRAMES)
    np.testing.assert_allclose(backbone(FRAMES), patches, atol=1e-5)
    assert cls.shape == (len(FRAMES), 64)


def test_a_new_length_does_not_recompile(backbone):
    backbone(FRAMES)
    with jax.no_tracing():
        assert [len(backbone(FRAMES[:count])) for count in (0, 1, CHUNK)] == [0, 1, CHUNK]


def test_bfloat16_is_close_to_float32(backbone):
    half = dataclasses.replace(backbone, vit=backbone.vit.clone(dtype=jnp.bfloat16))
    assert 0 < np.mean((half(FRAMES) - backbone(FRAMES)) ** 2) < 1e-3


def test_later_blocks_are_dropped(backbone):
    first = load_backbone("random", [0])
    assert set(backbone.params) - set(first.params) == {"block1"}
    np.testing.assert_allclose(first(FRAMES), backbone(FRAMES)[..., :32], atol=1e-5)


@pytest.mark.parametrize(("blocks", "kept"), [((), (0, 1)), ([-1], (1,)), ([-1, 0], (0, 1))])
def test_blocks_are_sorted_and_non_negative(blocks, kept):
    assert load_backbone("random", blocks).blocks == kept


def test_the_digest_follows_weights_and_blocks(backbone):
    changed = backbone.params | {"prefix": backbone.params["prefix"] + 1}
    assert dataclasses.replace(backbone, params=changed).digest != backbone.digest
    assert load_backbone("random", [1]).digest != backbone.digest
    assert load_backbone("random").digest == backbone.digest


def test_the_digest_is_the_one_that_existing_stores_hold(backbone):
    assert backbone.digest == "b1c04a9c30b6bc9a"


def test_restore_gives_back_what_was_saved(tmp_path):
    saved = load_backbone("random", [1])
    saved.save(tmp_path / "saved")
    restored = Backbone.restore(tmp_path / "saved")
    assert (restored.name, restored.blocks, restored.digest) == ("random", (1,), saved.digest)
    np.testing.assert_array_equal(restored(FRAMES), saved(FRAMES))


def test_restore_names_a_bad_file(backbone, tmp_path):
    backbone.save(tmp_path / "whole")
    (tmp_path / "cut").write_bytes((tmp_path / "whole").read_bytes()[:-100])
    tensors = {"x": np.zeros(1)}
    safetensors.numpy.save_file(tensors, tmp_path / "other")
    safetensors.numpy.save_file(
        tensors, tmp_path / "future", {"backbone_format": str(FORMAT_VERSION + 1)}
    )
    causes = dict(absent="missing", cut="cut short", other="not a saved", future="Upgrade")
    for name, cause in causes.items():
        with pytest.raises(UserError, match=f"{tmp_path / name}: .*{cause}"):
            Backbone.restore(tmp_path / name)


@pytest.mark.parametrize(
    ("frames", "cure"),
    [
        (FRAMES / 255, "give uint8"),
        (FRAMES[0], r"\[T, H, W, 3\]"),
        (FRAMES.transpose(0, 3, 1, 2), r"\[T, H, W, 3\]"),
        (FRAMES[:, :15], "resize .* 16x24"),
    ],
)
def test_wrong_frames_are_refused(backbone, frames, cure):
    with pytest.raises(UserError, match=cure):
        backbone(frames)


@pytest.mark.parametrize(
    ("blocks", "cause"), [([2], "out of range"), ([-3], "out of range"), ([1, -1], "repeated")]
)
def test_wrong_blocks_are_refused(blocks, cause):
    with pytest.raises(UserError, match=cause):
        load_backbone("random", blocks)


def test_an_empty_or_absent_folder_is_named(tmp_path):
    with pytest.raises(UserError, match=f"{tmp_path}: there is no config.json"):
        load_backbone(tmp_path)
    with pytest.raises(UserError, match="absent: not a folder"):
        load_backbone(tmp_path / "absent")


@pytest.mark.parametrize(
    "error",
    [
        huggingface_hub.errors.RepositoryNotFoundError("404", response=mock.MagicMock()),
        huggingface_hub.errors.LocalEntryNotFoundError("no connection"),
    ],
)
def test_an_unknown_or_unreachable_name_is_named(monkeypatch, error):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock(side_effect=error))
    with pytest.raises(UserError, match=r"some/model: .*check the name and the network"):
        load_backbone("some/model")


@pytest.mark.parametrize(("status", "headers"), [(401, {"X-Error-Code": "GatedRepo"}), (403, {})])
def test_a_gated_or_refused_download_says_how_to_get_access(monkeypatch, tmp_path, status, headers):
    class Refusal(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()

    # The real client against a local server, since what it raises is the thing to get right.
    with http.server.HTTPServer(("127.0.0.1", 0), Refusal) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        local = dict(endpoint=f"http://127.0.0.1:{server.server_port}", token=False)
        download = functools.partial(huggingface_hub.hf_hub_download, cache_dir=tmp_path, **local)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        with pytest.raises(UserError, match=r"some/model: .*refused access.*hf auth login"):
            load_backbone("some/model")
        server.shutdown()
