import jax
import pytest

from sdm_jax.config import load_config
from sdm_jax.performance import counting
from sdm_jax.sdm.workload import SdmWorkload
from tests.helpers import HALF_MODEL

FEATURES = {"data.feed": "features"}


def test_the_papers_step_is_counted_as_by_hand():
    frames, patches, channels, width, queries, heads = 5, 256, 9216, 768, 5, 12
    pairs, moving = frames - 1, 6 / 8
    square = 2 * width**2  # one token through one width x width layer
    logits, averages = (2 * 2 * patches * x for x in (width, heads * width))
    among_queries, rest = queries * 4 * square, (3 + 8) * square + logits + averages
    # After the last block's self-attention, only two queries go on.
    scan = pairs * (4 * among_queries + (3 * queries + 2) * rest)
    predictor = pairs * 2 * (patches * (4 + 8) * square + 4 * patches**2 * width + 2 * square)
    forward = {
        "fusion": frames * patches * (2 * channels * width + square),
        "primary keys": 4 * frames * patches * square,
        "primary scan": scan,
        "primary predictor": predictor,
        "residual keys": moving * 4 * 2 * pairs * patches * square,
        "residual scan": moving * scan,
        "residual predictor": moving * predictor,
        "head": (3 / 8 + moving) * pairs * patches * square,
    }
    expected = {stage: 3 * flops for stage, flops in forward.items()}
    expected["fusion"] -= frames * patches * 2 * channels * width  # no gradient to the features
    # The later frames, and a static camera's first, are projected. A device has 32 clips.
    expected["head"] = 2 * forward["head"]  # The maps' gradient reuses the forward product.
    expected["head"] += 2 * (pairs + 1 / 8) * patches * 2 * width * channels
    expected["head"] += 2 * channels * square / 32
    flops = counting.flops_per_clip(SdmWorkload(load_config("sdm", FEATURES), jax.devices()))
    assert flops == expected and sum(flops.values()) <= 290e9


def test_the_backbones_flops_are_those_of_its_blocks():
    workload = SdmWorkload(
        load_config("smoke", HALF_MODEL | {"data.feed": "frames"}), jax.devices()
    )
    traced = counting.flops_per_clip(workload)["backbone"] / 3
    embedding = 2 * 16 * (8 * 8 * 3) * 32
    assert workload.backbone_flops == traced - embedding


def test_xla_counts_the_same_once_the_scans_are_unrolled():
    overrides = {"model.width": 512, "data.frames": 4, "speed.unroll": 3, "batch_size": 32}
    workload = SdmWorkload(load_config("smoke", HALF_MODEL | overrides), jax.devices()[:1])
    gradient = jax.jit(jax.grad(workload.learner.loss))
    theirs = gradient.lower(workload.shapes[0].params, workload.shapes[1]).cost_analysis()["flops"]
    rolled = workload.changed({"speed.unroll": 1})
    # XLA's count includes the work between matmuls.
    assert 0.97 * theirs < 32 * sum(counting.flops_per_clip(rolled).values()) < theirs


@pytest.mark.parametrize("fsdp", [1, 4])
def test_a_ring_sends_the_weights_twice_less_its_own_part(fsdp):
    workload = SdmWorkload(load_config("smoke", HALF_MODEL | {"mesh.fsdp": fsdp}), jax.devices())
    floats = 1 + sum(x.size for x in jax.tree.leaves(workload.shapes[0].params))  # and the loss
    assert counting.bytes_sent(workload.traced.jaxpr.jaxpr, workload.mesh) == 2 * 3 / 4 * 4 * floats
