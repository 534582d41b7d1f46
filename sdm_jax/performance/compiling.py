"""Compiles a workload's training step for the benchmarks of any model."""

import time
from typing import Any

from sdm_jax.performance import counting
from sdm_jax.performance.timing import Job
from sdm_jax.training.workload import RunningStep, Workload, device_bytes


def compile_step(workload: Workload) -> tuple[Job, dict[str, Any]]:
    """Returns the step as a job to time, and its compile time, memory and FLOPs per clip."""
    began = time.perf_counter()
    step = RunningStep(workload)
    row = dict(
        compile_s=time.perf_counter() - began,
        peak_bytes=device_bytes(step.program),
        flops_per_clip=sum(counting.flops_per_clip(workload).values()),
    )
    return Job(step, step.wait), row
