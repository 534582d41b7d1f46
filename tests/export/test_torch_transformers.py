"""An export as `transformers.AutoModel` loads it."""

import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoModel

import sdm_jax
from tests.helpers import write_frames
from tests.models import exported, in_pytorch, random_model, small_model
from tests.pictures import filmed

ROOT = Path(__file__).parents[2]
MATCHING = {"model.matching": True, "model.warping": True, "features.brightness": 4}
FRAMES = filmed(0.03, 0.01, frames=3)


@pytest.fixture(scope="module", autouse=True)
def modules_cache(tmp_path_factory):
    """Keeps transformers' copies of the export's code out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        cache = str(tmp_path_factory.mktemp("modules"))
        patch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", cache)
        patch.setattr(sys, "path", list(sys.path))
        yield


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    return exported(small_model(), tmp_path_factory.mktemp("auto") / "my model.v1")


@pytest.fixture(scope="module")
def matching(tmp_path_factory):
    model = random_model(MATCHING | {"features.image_size": 64})
    return exported(model, tmp_path_factory.mktemp("matching"))


def auto(path, **options):
    return AutoModel.from_pretrained(path, trust_remote_code=True, **options)


def test_it_gives_jaxs_tokens_and_probes(export):
    model, expected = auto(export, device_map="auto"), small_model().encode(FRAMES)
    assert isinstance(model, transformers.PreTrainedModel) and not model.training
    assert model.config.image_size == 32
    assert not any(x.requires_grad for x in model.backbone.parameters())
    np.testing.assert_allclose(motion := model.encode(FRAMES), expected, atol=1e-4)
    camera = small_model().probes["camera"](expected.primary)
    np.testing.assert_allclose(model.probes["camera"](motion.primary), camera, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        (dict(dtype=torch.bfloat16, device_map={"": "cpu"}), torch.bfloat16),
        (dict(torch_dtype="float16", device="cpu"), torch.float16),
        (dict(dtype="float64"), torch.float64),
        (dict(dtype="auto"), torch.float32),
    ],
)
def test_a_dtype_applies_to_all_but_matching(export, matching, options, dtype):
    model = auto(export, **options)
    assert {x.dtype for x in model.parameters()} == {model.dtype, dtype} == {dtype}
    motion = torch.stack(model.encode(FRAMES))
    np.testing.assert_allclose(motion.double(), small_model().encode(FRAMES), atol=0.2)

    model, exact = auto(matching, **options), in_pytorch(matching)
    assert model.dtype == dtype
    for ours, theirs in zip(model.dynamics.buffers(), exact.dynamics.buffers(), strict=True):
        assert (ours == theirs).all()
    primary = model.encode(FRAMES).primary
    assert primary.dtype == torch.promote_types(dtype, torch.float32)
    np.testing.assert_allclose(primary, exact.encode(FRAMES).primary, atol=0.02)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_matching_stays_in_float32(export, matching, dtype):
    model, plain = in_pytorch(matching), in_pytorch(export)
    clips = model.preprocess(FRAMES)[None]
    exact = model(clips)
    with torch.autocast("cpu", dtype):
        (loss := model.loss(model(clips))).backward()
        (motion,), (others,) = model.encode_batch([FRAMES]), plain.encode_batch([FRAMES])
        tokens = model.dynamics(None, *exact.features.unbind(1)[:2])[:2]
        _, twice = model.predict(exact.features[:, 0], *tokens)
    torch.testing.assert_close(tokens, (exact.primary[:, 0], exact.residual[:, 0]))
    torch.testing.assert_close(twice, exact.twice[:, 0])
    torch.testing.assert_close(motion.primary, exact.primary[0], atol=0.02, rtol=0)
    assert loss.item() == pytest.approx(model.loss(exact).item(), rel=0.05)
    np.testing.assert_allclose(torch.stack(others).float(), plain.encode(FRAMES), atol=0.2)


def test_an_unknown_distance_is_refused(export):
    model = in_pytorch(export)
    model.config["training"]["config"]["loss"]["distance"] = "huber"
    with pytest.raises(ValueError, match="loss.distance is 'huber'"):
        model.loss(model(model.preprocess(FRAMES)[None]))


def test_both_loaders_take_a_subfolder(export, tmp_path):
    commit = "a" * 40
    root = tmp_path / "models--owner--many" / "snapshots" / commit
    shutil.copytree(export, root / "small")
    shutil.copy(export / "modeling_sdm.py", root)  # transformers looks for code only there.
    hub = dict(revision=commit, cache_dir=tmp_path, local_files_only=True)
    for load in (type(in_pytorch(export)).from_pretrained, auto):
        for model in (load(root, subfolder="small"), load("owner/many", subfolder="small", **hub)):
            assert model.probes.keys() == {"camera", "object"}


def test_every_tensor_goes_to_the_device(matching):
    """The meta device stands in for an accelerator."""
    model = auto(matching, device_map="meta", dtype="bfloat16")
    assert {x.device.type for x in [*model.parameters(), *model.buffers()]} == {"meta"}


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (dict(dtype=torch.int8), "dtype is torch.int8"),
        (dict(device_map="cuda:99"), "'cuda:99' cannot be used"),
        (dict(device_map=dict(backbone="cpu", dynamics=0)), "give one device"),
        (dict(load_in_8bit=True), "cannot be given load_in_8bit"),
        (dict(fps=30), "cannot be given fps"),
    ],
)
def test_what_it_cannot_do_is_refused(export, options, said):
    with pytest.raises(ValueError, match=said):
        auto(export, **options)


def test_changed_or_missing_weights_are_refused(export, tmp_path):
    weights = shutil.copytree(export, tmp_path / export.name) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    for _ in range(2):
        with pytest.raises(ValueError, match="is missing, cut short, damaged"):
            auto(weights.parent)
        weights.unlink(missing_ok=True)


def test_what_it_saves_is_an_export_for_every_loader(export, tmp_path):
    model = auto(export)
    model.loss(model(model.preprocess(FRAMES)[None])).backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    model.save_pretrained(saved := tmp_path / export.name, safe_serialization=True)
    before, after = (json.loads((x / "config.json").read_text()) for x in (export, saved))
    assert after.keys() == before.keys() and after["sha256"] != before["sha256"]
    for back in (auto(saved), in_pytorch(saved)):
        assert not back.probes
        torch.testing.assert_close(back.state_dict(), model.state_dict(), atol=0, rtol=0)
    tuned = sdm_jax.load(saved).params["initial_primary"]
    np.testing.assert_array_equal(tuned, model.dynamics.initial_primary.detach())


def test_a_hub_name_loads_at_its_revision(export, tmp_path):
    """Through the hub's own cache, offline."""
    repository, commit = tmp_path / "models--owner--sdm", "a" * 40
    shutil.copytree(export, repository / "snapshots" / commit)
    model = auto("owner/sdm", revision=commit, cache_dir=tmp_path, local_files_only=True)
    assert model.probes.keys() == {"camera", "object"}


def test_the_manuals_code_runs(export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(export, "models/builtin")
    write_frames(Path("a.mp4"), FRAMES, rate=2)
    write_frames(Path("b.mp4"), FRAMES[:2], rate=2)
    text, names = (ROOT / "docs" / "pytorch.md").read_text("utf-8"), {}
    text = text.partition("## Loading with transformers")[2]
    exec("".join(re.findall("```python\n(.*?)```", text, re.DOTALL)), names)
    assert [len(x.primary) for x in names["motions"]] == [2, 1, 4]
    assert names["pooled"].shape == (2, 32)


def test_the_example_learns_which_way_the_camera_moves(matching, tmp_path):
    moves = dict(left=(-1, 0), right=(1, 0), down=(0, 1))
    for name, (right, down) in moves.items():
        for i, speed in enumerate(np.linspace(0.02, 0.04, 5)):
            frames = filmed(speed * right, speed * down, frames=2 + i % 2, size=(128, 96 + 8 * i))
            write_frames(tmp_path / name / f"{i}.MKV", frames, rate=2)
        (tmp_path / name / "._0.MKV").write_text("what macOS leaves")
    example = runpy.run_path(str(ROOT / "examples" / "train_classifier.py"))
    assert example["main"]([str(matching), str(tmp_path), "--workers=0"]) == 1
