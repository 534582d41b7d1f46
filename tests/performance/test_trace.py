import numpy as np
import pytest

from sdm_jax.performance import trace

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
    stages = trace.stages_by_instruction(PROGRAM)
    assert [stages.get(x) for x in ("dot.1", "while.1", "copy.1", "fusion.1", "w")] == [
        *("primary scan", None, "residual predictor", "loss", "other")
    ]


@pytest.mark.parametrize("seed", range(5))
def test_overlapping_instructions_share_each_moment(seed):
    rng = np.random.default_rng(seed)
    spans = [trace.Span("abc"[i % 3], *sorted(rng.integers(100, size=2))) for i in range(9)]
    expected = dict.fromkeys("abc", 0.0)
    for moment in range(100):
        running = [name for name, start, end in spans if start <= moment < end]
        for name in running:
            expected[name] += 1 / len(running)
    assert trace.time_by_instruction(spans) == pytest.approx(expected)
