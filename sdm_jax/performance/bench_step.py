"""Times SDM's step beside the PyTorch ones and a bare matmul, on one device and in one run."""

import copy
import functools
import logging
import statistics
from typing import Any

import jax
from ml_collections import ConfigDict

from sdm_jax.layers.matmul import matmul
from sdm_jax.performance import memory, timing, torch_steps
from sdm_jax.performance.compiling import compile_step
from sdm_jax.performance.timing import Job
from sdm_jax.sdm.workload import SdmWorkload

OURS, WITH_BACKBONE = "sdm_jax", "sdm_jax with the backbone"
CPU_MATMUL, ACCELERATOR_MATMUL = 2048, 8192

log = logging.getLogger(__name__)


def bench_step(config: ConfigDict, rounds: int, compiled: bool) -> dict[str, Any]:
    """Measures the speed, FLOPs, compile time and memory of each step, on one microbatch.

    There is no PyTorch baseline on a TPU, or for a model with `matching` or `warping`.

    Args:
        config: The config to time. The batch is cut to one device's microbatch.
        rounds: How many times each step is timed.
        compiled: Whether the baselines include one under `torch.compile`.
    """
    device, workload = jax.devices()[0], _on_one_device(config)
    ours = {OURS: workload.changed({"data.feed": "features"})}
    if config.data.feed == "frames":
        ours[WITH_BACKBONE] = workload
    size = CPU_MATMUL if device.platform == "cpu" else ACCELERATOR_MATMUL
    jobs, matmuls = {}, [_matmul(size, config.model.dtype)]
    rows: dict[str, dict[str, Any]] = {}

    for name, work in ours.items():
        log.info("Compiling %s", name)
        jobs[name], rows[name] = compile_step(work)

    first_calls = {}
    has_baselines = not any(config.model.get(key) for key in torch_steps.JAX_ONLY_OPTIONS)
    torch_device = dict(cpu="cpu", gpu="cuda").get(device.platform)
    if has_baselines and torch_device:
        flops = torch_steps.flops_per_clip(ours[OURS])
        theirs = torch_steps.TorchSteps(ours[OURS], torch_device)
        theirs.start()
        matmuls.append(Job(theirs.matmul(size), theirs.wait))
        growth_of = memory.cuda_growth if torch_device == "cuda" else memory.host_growth
        for name in (x for x in flops if compiled or x != torch_steps.COMPILED):
            log.info("Starting %s", name)
            jobs[name] = Job(functools.partial(theirs.step, name), theirs.wait)
            first_calls[name], growth = growth_of(jobs[name].seconds)
            peak = None if growth is None else growth + theirs.resident_bytes
            rows[name] = dict(compile_s=0.0, peak_bytes=peak, flops_per_clip=flops[name])

    ceilings = {f"matmul {i}": job for i, job in enumerate(matmuls)}
    # Our steps warm up last, because measuring memory gave pages back to the system, and they have
    # the most to take again.
    for job in [*matmuls, *(jobs[name] for name in ours)]:
        job.seconds()
    seconds = timing.interleave(jobs | ceilings, rounds)
    ceiling = 2 * size**3 / min(statistics.median(seconds[name]) for name in ceilings)
    for name, row in rows.items():
        row |= timing.rate("clips", workload.config.batch_size, seconds[name])
        row["mfu"] = row["clips_per_s"] * row["flops_per_clip"] / ceiling
    if (name := torch_steps.COMPILED) in first_calls:
        rows[name]["compile_s"] = max(first_calls[name] - statistics.median(seconds[name]), 0)

    fastest = max(first_calls, key=lambda name: rows[name]["clips_per_s"], default=None)
    return dict(
        batch_size=workload.config.batch_size,
        dtype=config.model.dtype,
        matmul_flops_per_s=ceiling,
        steps=rows,
        fastest_baseline=fastest,
        speedup=rows[OURS]["clips_per_s"] / rows[fastest]["clips_per_s"] if fastest else None,
    )


def _on_one_device(config: ConfigDict) -> SdmWorkload:
    """Returns the step on one microbatch of one device, with AdamW, as the baselines run it."""
    config = copy.deepcopy(config)
    config.batch_size = max(config.batch_size // jax.device_count() // config.speed.accumulate, 1)
    config.mesh.fsdp, config.speed.accumulate, config.optimizer.name = 1, 1, "adamw"
    return SdmWorkload(config, jax.devices()[:1])


def _matmul(size: int, dtype: str) -> Job:
    x = jax.random.normal(jax.random.key(0), (size, size), dtype)
    square = jax.jit(lambda x: matmul(x, x))
    last: dict[str, jax.Array] = {}
    return Job(lambda: last.update(y=square(x)), lambda: jax.block_until_ready(last))
