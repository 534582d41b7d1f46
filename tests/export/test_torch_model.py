"""An export's modeling_sdm.py against the JAX model."""

import os
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
import torch

import sdm_jax
from sdm_jax.backbones.architectures import KNOWN
from sdm_jax.sdm.exports import to_torch
from sdm_jax.sdm.loss import Objective
from tests.helpers import write_video
from tests.models import exported, in_pytorch, random_model, small_model
from tests.pictures import filmed, with_mover
from tests.videos import numbered, numbers, write

# Between them, every option of the model and of each family of backbones.
VARIANTS = dict(
    dinov2=({"model.extractor_depth": 2}, dict(grid=7, antialias=True)),
    mae=({"model.joint": True, "model.width": 40}, dict(grid=3, registers=0, norm_eps=1e-12)),
    siglip=(
        {"model.registers": 0, "model.predictor_depth": 2},
        dict(blocks=(1,), registers=0, cls_token=False, tanh_gelu=True, pixel_std=(0.5,) * 3),
    ),
    dinov3=(
        {"model.joint": True, "model.pair_mixing": True},
        dict(grid=0, rope_base=100.0, swiglu=True),
    ),
    warping=({"model.warping": True}, {}),
)
WITHOUT_JAX = """
import sys
sys.modules.update(dict.fromkeys("jax flax sdm_jax scipy huggingface_hub transformers".split()))
import numpy as np
from modeling_sdm import SDM
np.save("tokens.npy", np.array(SDM.from_pretrained(".").encode(sys.argv[1])))
"""


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "clip.mkv", 11, seed=0)


@pytest.fixture(scope="module")
def frames(video):
    return sdm_jax.read_video(video, size=32)[0]


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    return exported(small_model(), tmp_path_factory.mktemp("export"))


@pytest.fixture
def model(export):
    return in_pytorch(export)


def test_the_source_rate_applies_to_arrays_and_raw_streams(model, frames, tmp_path):
    for clip in (frames, torch.from_numpy(frames), iter(frames)):
        np.testing.assert_array_equal(model.preprocess(clip, source_fps=6), frames[::3])
    assert len(model.encode(frames, source_fps=6).primary) == 3
    raw = write(tmp_path / "a.mjpeg", numbered(13), "mjpeg", pix_fmt="yuvj420p")
    assert numbers(model.preprocess(raw, source_fps=8).numpy()) == [0, 4, 8, 12]


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_and_backbone_gives_the_same_tokens(variant, video, tmp_path):
    overrides, fields = VARIANTS[variant]
    ours = random_model(overrides, KNOWN["random"].clone(**fields))
    theirs = in_pytorch(exported(ours, tmp_path)).encode(video)
    np.testing.assert_allclose(theirs, ours.encode(video), atol=1e-4)


@pytest.mark.parametrize("warping", [False, True])
def test_matching_gives_the_same_tokens_loss_and_gradients(warping, tmp_path):
    """On a photograph. Flat blocks have many equally good matches, between which rounding picks."""
    options = {"model.matching": True, "model.warping": warping, "model.extractor_depth": 2}
    ours = random_model(options | {"features.brightness": 4, "features.image_size": 64})
    theirs, labels = in_pytorch(exported(ours, tmp_path)), np.arange(3)
    clips = np.array([filmed(x, 0.01, x / 2, size=(256, 256)) for x in (0.02, 0, -0.04)])
    clips = np.array([theirs.preprocess(with_mover(clip, 9, 4)) for clip in clips])
    features = ours.backbone(np.concatenate(clips)).reshape(3, 3, 64, -1)

    def loss_and_tokens(params):
        tokens = ours.model.apply({"params": params}, features).tokens
        return Objective().loss(ours.model, params, features, labels), tokens

    (loss, tokens), gradients = jax.jit(jax.value_and_grad(loss_and_tokens, has_aux=True))(
        ours.params
    )
    out = theirs(torch.from_numpy(clips))
    np.testing.assert_allclose([x.detach() for x in out[:2]], tokens, atol=2e-3)
    (total := theirs.loss(out, torch.from_numpy(labels))).backward()
    assert total.item() == pytest.approx(float(loss), rel=1e-3)
    expected = to_torch(dict(dynamics=gradients))
    found = dict(theirs.named_parameters())
    gaps = [x if found[k].grad is None else x - found[k].grad.numpy() for k, x in expected.items()]
    assert optax.tree.norm(gaps) < 0.02 * optax.tree.norm(expected)


def test_the_papers_size_gives_the_same_tokens(video, tmp_path):
    if not os.environ.get("SDM_TEST_LARGE_MODELS"):
        pytest.skip("set SDM_TEST_LARGE_MODELS=1 to run 210M weights")
    ours = random_model(vit=KNOWN["facebook/dinov2-with-registers-base"], name="sdm")
    frames = sdm_jax.read_video(video)[0][:5]
    gap = np.abs(
        np.subtract(in_pytorch(exported(ours, tmp_path)).encode(frames), ours.encode(frames))
    )
    print(f"{gap.max():.1e}")
    assert gap.max() < 1e-3


def test_it_needs_no_jax(export, video, frames):
    subprocess.run([sys.executable, "-c", WITHOUT_JAX, video], cwd=export, check=True)
    np.testing.assert_allclose(
        np.load(export / "tokens.npy"), small_model().encode(frames), atol=1e-4
    )


def test_arrays_tensors_streams_and_windows_agree(model, frames):
    wide = frames.repeat(2, axis=2)
    expected = small_model().encode(wide, window=4)
    for clip in (wide, torch.from_numpy(wide), iter(wide)):
        np.testing.assert_allclose(model.encode(clip, window=4), expected, atol=1e-4)
    assert model.encode(frames[:1]).primary.shape == (0, 32)
    for spoiled in (frames / 255, frames.transpose(0, 3, 1, 2)):
        with pytest.raises(ValueError, match="Give uint8 RGB"):
            model.encode(spoiled)


def test_the_probes_and_predictors_come_along(model, frames):
    ours, out = small_model(), model(model.preprocess(frames)[None])
    np.testing.assert_allclose(out.residual[0].detach(), ours.encode(frames).residual, atol=1e-4)
    expected = ours.probes["camera"](out.primary[0].detach().numpy())
    np.testing.assert_allclose(model.probes["camera"](out.primary), expected[None])
    np.testing.assert_allclose(model.probes["camera"](out.primary[0, 2]), expected[2])
    once, twice = model.predict(out.features[0, :-1], out.primary[0], out.residual[0])
    torch.testing.assert_close((once, twice), (out.once[0], out.twice[0]), atol=1e-4, rtol=0)
    rest = model(model.preprocess(frames[5:])[None], (out.primary[:, 4], out.residual[:, 4]))
    torch.testing.assert_close(rest.residual, out.residual[:, 5:], atol=1e-4, rtol=0)


def test_the_loss_and_gradients_are_jaxs_and_the_backbone_is_frozen(model, frames):
    ours, clips, labels = small_model(), frames[:9].reshape(3, 3, 32, 32, 3), np.arange(3)
    features = ours.projection(ours.backbone(frames[:9])).reshape(3, 3, 16, 24)
    loss, gradients = jax.jit(
        jax.value_and_grad(lambda p: Objective().loss(ours.model, p, features, labels))
    )(ours.params)
    theirs = model.loss(model(torch.from_numpy(clips)), torch.from_numpy(labels))
    theirs.backward()
    assert theirs.item() == pytest.approx(float(loss), rel=1e-5)
    found = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    expected = to_torch(dict(dynamics=gradients))
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        np.testing.assert_allclose(found[name], gradient, rtol=1e-3, atol=2e-5, err_msg=name)


def test_it_compiles_as_one_graph(model, frames):
    """Inductor's C++ takes minutes to build, so only SDM_TEST_LARGE_MODELS runs it."""
    backend = "inductor" if os.environ.get("SDM_TEST_LARGE_MODELS") else "eager"
    clips = torch.from_numpy(frames[None, :3])
    compiled = torch.compile(model, backend=backend, fullgraph=True)(clips)
    torch.testing.assert_close(tuple(compiled), tuple(model(clips)), atol=1e-4, rtol=0)
    model.loss(compiled).backward()
    assert model.dynamics.initial_primary.grad.any()


def test_weights_changed_in_pytorch_load_in_jax_without_stale_probes(model, frames, tmp_path):
    model.loss(model(torch.from_numpy(frames[None]))).backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(ValueError, match="not from an export"):
        model.save_pretrained(tmp_path)
    model.save_pretrained(saved := exported(small_model(), tmp_path / "saved"))
    assert not (saved / "README.md").exists() and not in_pytorch(saved).probes
    back = sdm_jax.load(saved)
    assert back.digest != small_model().digest and not back.probes
    np.testing.assert_allclose(back.encode(frames), model.encode(frames), atol=1e-4)
