"""The paper's step, lowered for accelerators that are not here."""

import functools
import re
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from sdm_jax.config import load_config
from sdm_jax.performance import counting
from sdm_jax.sdm import learner
from sdm_jax.sdm.workload import SdmWorkload, architecture

COLLECTIVE = r"all.reduce|all.gather|reduce.scatter|all.to.all|collective.permute"
H100, A100, V100 = (
    SimpleNamespace(device_kind=kind, platform="gpu", compute_capability=level)
    for kind, level in [("NVIDIA H100", "9.0"), ("NVIDIA A100", "8.0"), ("Tesla V100", "7.0")]
)


@pytest.mark.parametrize(
    ("device", "overrides", "flash"),
    [
        (H100, {}, (True, True)),
        (A100, {}, (True, True)),
        (V100, {}, (False, False)),
        (SimpleNamespace(device_kind="TPU v5 lite", platform="tpu"), {}, (False, False)),
        (H100, {"model.dtype": "float32"}, (False, True)),
        (H100, {"model.heads": 3}, (False, True)),
        (H100, {"features.image_size": 210}, (False, True)),
        (H100, {"deterministic": True}, (False, False)),
        (H100, {"speed.flash_attention": False}, (False, False)),
    ],
)
def test_flash_attention_is_chosen_by_device_and_shape(device, overrides, flash):
    config = load_config("sdm_frames", overrides | {"features.dtype": "bfloat16"})
    mesh = SimpleNamespace(devices=np.array([device]), size=1)
    chosen = learner.Learner.of(config, architecture(config.features), (2,), mesh)
    assert (chosen.model.flash, chosen.vit.flash) == flash
    assert chosen.model.unroll == (8 if device.platform == "gpu" else 1)


def operations(module, name="main", in_loop=False):
    """Each operation that a function runs, through its calls, and whether a loop holds it."""
    functions = {op.attributes["sym_name"].value: op for op in module.body if op.regions}

    def walk(parent, in_loop):
        for op in (op.operation for x in parent.regions for block in x for op in block):
            yield op, in_loop
            inner = functions[op.attributes["callee"].value] if op.name == "func.call" else op
            yield from walk(inner, in_loop or op.name == "stablehlo.while")

    return list(walk(functions[name], in_loop))


@pytest.mark.parametrize(("platform", "feed"), [("cuda", "frames"), ("tpu", "features")])
def test_the_full_width_step_lowers_and_moves_only_weights(monkeypatch, platform, feed):
    if platform == "cuda":
        has_flash = functools.partial(learner.has_flash, H100)
        monkeypatch.setattr(learner, "has_flash", lambda _, module: has_flash(module))
        monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    shallow = {"model.extractor_depth": 1, "model.predictor_depth": 1, "features.blocks": (0, 1)}
    config = load_config("sdm", shallow | {"mesh.fsdp": 2, "data.feed": feed})
    workload = SdmWorkload(config, jax.devices())
    found = operations(workload.traced.lower(lowering_platforms=(platform,)).compiler_ir())

    assert any(op.name == "stablehlo.dot_general" and in_loop for op, in_loop in found)
    shapes = {x.shape for x in jax.tree.leaves(workload.trainer.shapes.params)}
    shapes |= {x.sharding.shard_shape(x.shape) for x in jax.tree.leaves(workload.shapes[0])}
    collectives = [(op, in_loop) for op, in_loop in found if re.search(COLLECTIVE, op.name)]
    assert len(collectives) > 100
    for op, in_loop in collectives:
        assert not in_loop and tuple(op.operands[0].type.shape) in shapes

    calls = [(op, in_loop) for op, in_loop in found if op.name == "stablehlo.custom_call"]
    flash = [in_loop for op, in_loop in calls if is_flash(op)]
    # The backbone's 2 blocks, and the predictors' 2 both forwards and backwards.
    assert flash == [False] * (2 + 2 * 2) * (platform == "cuda")


def is_flash(op):
    return op.attributes["call_target_name"].value.startswith(("__cudnn", "CustomSPMD"))


def test_a_matching_models_products_keep_all_of_float32_on_a_tpu():
    overrides = {"model.matching": True, "features.brightness": 4, "model.width": 24}
    workload = SdmWorkload(load_config("smoke", overrides), jax.devices()[:1])
    gradient = jax.jit(jax.grad(workload.learner.loss))
    traced = gradient.trace(workload.shapes[0].params, workload.shapes[1])
    found = [x.equation for x in counting._operations(traced.jaxpr.jaxpr)]
    precisions = {x.params["precision"] for x in found if x.primitive.name == "dot_general"}
    assert precisions == {(jax.lax.Precision.HIGHEST,) * 2}
