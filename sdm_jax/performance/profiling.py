"""Puts a traced step's time beside its FLOPs, stage by stage."""

import shlex
from pathlib import Path
from typing import Any

import jax

from sdm_jax.performance import counting, trace
from sdm_jax.performance.stages import STAGES
from sdm_jax.reporting.terminal import columns, with_si_prefix
from sdm_jax.training import watching
from sdm_jax.training.workload import RunningStep, Workload

STEPS = 3


def trace_step(step: RunningStep, folder: Path) -> None:
    """Warms a step up, and then traces it STEPS times into `folder`."""
    step()
    step.wait()
    with watching.tracing(folder, step.program):
        for i in range(STEPS):
            with jax.profiler.StepTraceAnnotation(watching.STEP, step_num=i):
                step()
                step.wait()


def profile(workload: Workload, folder: Path, read_data: bool) -> dict[str, Any]:
    """Returns each stage's seconds and FLOPs, from the newest trace in `folder`."""
    times = trace.read_times(trace.newest_trace(folder) or folder)
    flops = counting.flops_per_clip(workload)
    stages = {
        stage: dict(seconds=times.seconds.get(stage, 0.0), flops_per_clip=flops.get(stage, 0.0))
        for stage in STAGES
        if stage in times.seconds or stage in flops
    }
    return dict(
        trace=str(folder),
        steps=times.steps,
        stages=stages,
        unattributed=times.unattributed,
        idle=times.idle,
        data_wait=times.data_wait if read_data else None,
    )


def as_text(metrics: dict[str, Any]) -> str:
    """Formats the result of `profile` for the terminal."""
    unknown, wait = dict(seconds=metrics["unattributed"], flops_per_clip=0), metrics["data_wait"]
    stages = metrics["stages"] | dict(
        unattributed=unknown, idle=unknown | dict(seconds=metrics["idle"])
    )
    total = {key: sum(x[key] for x in stages.values()) for key in unknown}
    rows = [("Stage", "ms per step", "Share", "Matmuls per clip")]
    rows += [
        (
            name,
            f"{1e3 * x['seconds']:,.1f}",
            f"{x['seconds'] / total['seconds']:.1%}",
            with_si_prefix(x["flops_per_clip"], "FLOP") if x["flops_per_clip"] else "",
        )
        for name, x in (stages | dict(total=total)).items()
    ]
    rows.append(("data wait", "no data read" if wait is None else f"{1e3 * wait:,.1f}", "", ""))
    lines = [columns(rows), ""]
    if unknown["seconds"] > total["seconds"] / 10:
        lines.append(
            "Much of the time has no operation's name. On a GPU, trace again without command "
            "buffers, by setting XLA_FLAGS=--xla_gpu_enable_command_buffer= (with no value)."
        )
    lines.append(
        f"A device's mean over {metrics['steps']} steps, gradients included. To open the trace:"
    )
    lines.append(f"  pip install xprof && xprof --logdir {shlex.quote(metrics['trace'])}")
    return "\n".join(lines)
