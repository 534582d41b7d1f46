"""`sdm profile`: shows a training step's time and FLOPs by stage."""

import logging
import shlex
from json import dumps
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from sdm_jax.config.models import model_name
from sdm_jax.files import named_errors
from sdm_jax.performance import counting, trace
from sdm_jax.performance.stages import STAGES
from sdm_jax.reporting.terminal import columns, with_si_prefix
from sdm_jax.training import tracing
from sdm_jax.training import workdir as workdirs
from sdm_jax.training.workload import RunningStep, Workload, workload_class, workload_of

STEPS = 3
RANDOM = "profile_random"

log = logging.getLogger(__name__)


def run(config: ConfigDict, workdir: Path, json: bool) -> int:
    """Reads the run's newest trace or, if there is none, traces the config's step on noise."""
    with named_errors(workdir, "--workdir"):
        folder = workdir / tracing.PROFILE
        if path := trace.newest_trace(folder):
            workload = _as_run(config, workdir)
        else:
            log.info("%s has no trace (see config.profile_steps). Using random clips.", workdir)
            folder, workload = workdir / RANDOM, workload_of(config, jax.devices())
            _trace_random(workload, folder)
        times = trace.read_times(path or trace.newest_trace(folder) or folder)
    flops = counting.flops_per_clip(workload)
    stages = {
        stage: dict(seconds=times.seconds.get(stage, 0.0), flops_per_clip=flops.get(stage, 0.0))
        for stage in STAGES
        if stage in times.seconds or stage in flops
    }
    data_wait = times.data_wait if path else None
    metrics = dict(trace=str(folder), steps=times.steps, stages=stages, data_wait=data_wait)
    print(dumps(metrics) if json else _text(metrics))
    return 0


def _as_run(config: ConfigDict, workdir: Path) -> Workload:
    """Returns one device's part of the run's step. The run may have had more than this host."""
    record = workdirs.read_record(workdir, model_name(config))
    config.update(record["config"])
    config.batch_size //= record["devices"]
    config.mesh.fsdp = 1
    return workload_class(config).of_run(config, record, jax.devices()[:1])


def _trace_random(workload: Workload, folder: Path) -> None:
    step = RunningStep(workload)
    step()
    step.wait()
    with tracing.tracing(folder, step.program):
        for i in range(STEPS):
            with jax.profiler.StepTraceAnnotation(tracing.STEP, step_num=i):
                step()
                step.wait()


def _text(metrics: dict[str, Any]) -> str:
    stages, wait = metrics["stages"], metrics["data_wait"]
    total = {key: sum(x[key] for x in stages.values()) for key in ("seconds", "flops_per_clip")}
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
    return (
        f"{columns(rows)}\n\nA device's mean over {metrics['steps']} steps, gradients included. "
        f"To open the trace:\n  pip install xprof && xprof --logdir {shlex.quote(metrics['trace'])}"
    )
