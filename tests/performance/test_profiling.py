from types import SimpleNamespace

import numpy as np
import pytest

from sdm_jax.performance import profiling

PROGRAM = """
%body (x: f32[2]) -> f32[2] {
  ROOT %dot.1 = f32[2] dot(%x), metadata={op_name="jit(step)/primary_extractor.scan/while/dot"}
}
%fused (y: f32[2]) -> f32[2] {
  %sub.1 = f32[2] subtract(%y), metadata={op_name="jit(step)/transpose(jvp(loss))/sub"}
  ROOT %convert.1 = bf16[2] convert(%sub.1)
}
ENTRY %main (w: f32[2]) -> f32[2] {
  %w = f32[2] parameter(0), metadata={op_name="state.params['fusion']"}
  %while.1 = f32[2] while(%w), body=%body
  %add.1 = f32[2] add(%w), metadata={op_name="jit(step)/jvp(SDM)/residual_predictor/add"}
  %copy.1 = f32[2] copy(%add.1)
  ROOT %fusion.1 = f32[2] fusion(%copy.1), kind=kLoop, calls=%fused
}
"""


def test_instructions_get_their_stages():
    stages = profiling.stages_by_instruction(PROGRAM)
    assert [stages.get(x) for x in ("dot.1", "while.1", "copy.1", "fusion.1", "w")] == [
        *("primary scan", None, "residual predictor", "loss", "other")
    ]


@pytest.mark.parametrize("seed", range(5))
def test_overlapping_instructions_share_each_moment(seed):
    rng = np.random.default_rng(seed)
    spans = [profiling.Span("abc"[i % 3], *sorted(rng.integers(100, size=2))) for i in range(9)]
    expected = dict.fromkeys("abc", 0.0)
    for moment in range(100):
        running = [name for name, start, end, _ in spans if start <= moment < end]
        for name in running:
            expected[name] += 1 / len(running)
    assert profiling.time_by_instruction(spans) == pytest.approx(expected)


def test_a_queued_instruction_is_not_charged_for_the_work_that_it_waits_behind():
    spans = [
        profiling.Span("copy", 0, 1),
        profiling.Span("copy", 1, 100, True),
        profiling.Span("dot", 10, 98),
    ]
    assert profiling.time_by_instruction(spans) == dict(copy=12, dot=88)


def test_a_gpus_kernels_are_found_by_name_and_the_rest_is_reported_as_unattributed():
    def kernel(name, start, end, **stats):
        return SimpleNamespace(name=name, start_ns=start, end_ns=end, stats=stats.items())

    kernels = [
        kernel("gemm", 0, 10, hlo_module="jit_step", hlo_op="dot.1"),
        kernel("fusion_1", 10, 30, hlo_module="jit_step", hlo_op="command_buffer_2"),
        kernel("cudnn_sdpa", 30, 70),
        kernel("MemcpyH2D", 70, 80),
        kernel("gemm", 80, 99, hlo_module="jit_diagnose", hlo_op="dot.1"),
    ]
    lines = [SimpleNamespace(name=x, events=kernels) for x in ("Stream #13(Compute)", "XLA Ops")]
    (spans,) = profiling.spans_by_device(
        [SimpleNamespace(name="/device:GPU:0", lines=lines)]
    ).values()
    spans.append(profiling.Span("while.1", 0, 75))
    found = profiling.time_by_stage(spans, profiling.stages_by_instruction(PROGRAM))
    assert found == {"primary scan": 10, "loss": 20, "unattributed": 45}
