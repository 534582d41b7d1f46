"""Times SDM's step beside the PyTorch ones and a bare matmul, on one device and in one run."""

import contextlib
import logging
import statistics
from typing import Any

import jax
from ml_collections import ConfigDict

from sdm_jax.layers.matmul import matmul
from sdm_jax.performance import timing
from sdm_jax.performance.bench_inference import JOBS, torch_device
from sdm_jax.performance.compiling import compile_step
from sdm_jax.performance.remote import remote
from sdm_jax.performance.timing import Job
from sdm_jax.sdm.variants import refuse_variant
from sdm_jax.sdm.workload import SdmWorkload
from sdm_jax.training.sharding import microbatch_size

OURS, WITH_BACKBONE = "sdm_jax", "sdm_jax with the backbone"
# These stand here, and not in `torch_steps`, so that this process never imports PyTorch.
COMPILED = "pytorch compiled"
JAX_ONLY_OPTIONS = ("matching", "warping", "variant")  # The baselines lack these of the model.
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
    refuse_variant(config, "bench")
    workload = _on_one_device(config)
    ours = {OURS: workload.changed({"data.feed": "features"})}
    if config.data.feed == "frames":
        ours[WITH_BACKBONE] = workload
    jobs, rows = {}, dict[str, dict[str, Any]]()
    for name, work in ours.items():
        log.info("Compiling %s", name)
        jobs[name], rows[name] = compile_step(work)
    ceilings, first_calls = {"matmul 0": matmul_job(config.model.dtype)}, {}

    with contextlib.ExitStack() as stack:
        if (device := torch_device()) and not any(map(config.model.get, JAX_ONLY_OPTIONS)):
            options = ours[OURS].config.to_dict()
            theirs = stack.enter_context(remote(f"{JOBS}:Steps", device, options, matmul_size()))
            ceilings["matmul 1"] = theirs.job("matmul")
            for name, flops in theirs.call("flops_per_clip").items():
                if compiled or name != COMPILED:
                    log.info("Starting %s", name)
                    jobs[name] = theirs.job("step", name)
                    first_calls[name], peak = theirs.call("first_step", name)
                    rows[name] = dict(compile_s=0.0, peak_bytes=peak, flops_per_clip=flops)
        # Measuring memory gave pages back to the system, so even what has run is warmed up again.
        seconds = timing.warm_up_and_interleave(jobs | ceilings, rounds)

    ceiling = 2 * matmul_size() ** 3 / min(statistics.median(seconds[name]) for name in ceilings)
    for name, row in rows.items():
        row |= timing.rate("clips", workload.config.batch_size, seconds[name])
        row["mfu"] = row["clips_per_s"] * row["flops_per_clip"] / ceiling
    if COMPILED in first_calls:
        running = statistics.median(seconds[COMPILED])
        rows[COMPILED]["compile_s"] = max(first_calls[COMPILED] - running, 0)

    fastest = max(first_calls, key=lambda name: rows[name]["clips_per_s"], default=None)
    ratios = [b / a for a, b in zip(seconds[OURS], seconds[fastest or OURS], strict=True)]
    return dict(
        batch_size=workload.config.batch_size,
        dtype=config.model.dtype,
        matmul_flops_per_s=ceiling,
        steps=rows,
        fastest_baseline=fastest,
        speedup=rows[OURS]["clips_per_s"] / rows[fastest]["clips_per_s"] if fastest else None,
        speedup_spread=[min(ratios), max(ratios)] if fastest else None,
    )


def _on_one_device(config: ConfigDict) -> SdmWorkload:
    """Returns the step on one microbatch of one device, with AdamW, as the baselines run it."""
    clips = microbatch_size(config, jax.device_count())
    return SdmWorkload.of_clips(config, clips, {"optimizer.name": "adamw"})


def matmul_size() -> int:
    return CPU_MATMUL if jax.default_backend() == "cpu" else ACCELERATOR_MATMUL


def matmul_job(dtype: str) -> Job:
    """Returns the job of multiplying two square matrices, whose sides are `matmul_size()`."""
    x = jax.random.normal(jax.random.key(0), (matmul_size(),) * 2, dtype)
    return timing.jax_job(jax.jit(lambda x: matmul(x, x)), x)
