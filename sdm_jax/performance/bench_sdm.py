"""SDM's benchmarks: they time the step beside its baselines, and the other parts of a run."""

import contextlib
import copy
import dataclasses
import functools
import logging
import os
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from sdm_jax.backbones.vit import DTYPES, param_shapes
from sdm_jax.data import feeds
from sdm_jax.errors import UserError
from sdm_jax.layers.matmul import matmul
from sdm_jax.layers.transformer import has_flash
from sdm_jax.performance import timing
from sdm_jax.performance.remote import Remote, remote, require_pytorch
from sdm_jax.performance.timing import Job, compile_step
from sdm_jax.reporting.terminal import columns, rate, with_si_prefix
from sdm_jax.sdm.variants import refuse_variant
from sdm_jax.sdm.workload import SdmWorkload, architecture
from sdm_jax.training.sharding import microbatch_size
from sdm_jax.video.sizes import height_and_width

OURS, WITH_BACKBONE = "sdm_jax", "sdm_jax with the backbone"
# These stand here, and not in `torch_jobs`, so that this process never imports PyTorch.
COMPILED = "pytorch compiled"
JAX_ONLY_OPTIONS = ("matching", "warping", "variant")  # The baselines lack these of the model.
CPU_MATMUL, ACCELERATOR_MATMUL = 2048, 8192

log = logging.getLogger(__name__)

CPU_FRAMES, ACCELERATOR_FRAMES = 8, 256  # in one call of the backbone
EMBEDDED_CALLS = 4  # An embedded video has this many times as many frames.
JOBS = "sdm_jax.performance.torch_jobs"


def measure(
    config: ConfigDict, parts: Sequence[str], rounds: int, compiled: bool
) -> dict[str, Any]:
    """Runs the benchmarks that `parts` names, and returns their metrics.

    Each benchmark's libraries are imported only when it runs, so that timing the step needs no data
    library.

    Args:
        config: The config to time.
        parts: Any of "step", "backbone", "embedding", "pipeline", "extraction" and "training".
        rounds: How many times each is timed.
        compiled: Whether the step's baselines include one under `torch.compile`.

    Raises:
        UserError: If `parts` names the rasteriser, or a baseline needs PyTorch and it is absent.
    """
    if "rasteriser" in parts:
        raise UserError("--parts: only Scr4tch has a rasteriser. Give --config scr4tch_quick.")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
    if {"step", "backbone", "embedding"} & set(parts):
        require_pytorch()
    metrics: dict[str, Any] = {}
    if "step" in parts:
        metrics |= bench_step(config, rounds, compiled)
    if "backbone" in parts:
        metrics["backbone"] = bench_backbone(config, rounds)
    stored = copy.deepcopy(config)  # The config of the parts that read a store
    feed = "features" if config.data.feed == feeds.AUTO else config.data.feed
    feeds.set_feed(stored, feed, jax.default_backend())
    with tempfile.TemporaryDirectory(prefix="sdm-bench-") as scratch:
        if "embedding" in parts:
            metrics["embedding"] = bench_embedding(config, rounds, Path(scratch))
        for part in (x for x in ("pipeline", "extraction", "training") if x in parts):
            from sdm_jax.performance import bench_data

            metrics[part] = bench_data.PARTS[part](stored, rounds, Path(scratch))
    return metrics


def as_text(metrics: dict[str, Any]) -> str:
    """Formats the metrics of `measure`, with the name of their `device`, for the terminal."""
    lines = [f"On {metrics['device']}. Rates are medians, with their range."]
    if steps := metrics.get("steps"):
        title = f"Step of {metrics['batch_size']} clips in {metrics['dtype']}"
        ceiling = with_si_prefix(metrics["matmul_flops_per_s"], "FLOP/s")
        lines += ["", timing.steps_table(title, steps)]
        lines.append(f"MFU is against the fastest bare matmul, {ceiling}.")
        if metrics["speedup"]:
            low, high = metrics["speedup_spread"]
            lines.append(
                f"Speedup: {metrics['speedup']:.2f} over {metrics['fastest_baseline']}, and "
                f"{low:.2f} to {high:.2f} within a round."
            )
    for part in filter(metrics.get, ("backbone", "embedding")):
        rows: list[Any] = [(f"{part.capitalize()}, frames/s", "sdm_jax", "PyTorch", "Speedup")]
        for dtype, x in metrics[part].items():
            theirs = (
                (rate(x["pytorch"], "frames"), f"{x['speedup']:.2f}") if x["speedup"] else ("", "")
            )
            rows.append((dtype, rate(x["sdm_jax"], "frames"), *theirs))
        lines += ["", columns(rows)]
    if pipeline := metrics.get("pipeline"):
        title = f"Reading {with_si_prefix(pipeline['bytes_per_clip'], 'B')} clips"
        reading = [
            (title, "Clips/s", "Start", "Memory"),
            ("raw preadv", rate(pipeline["raw"], "clips"), "", ""),
        ]
        for clips, x in pipeline["by_clips"].items():
            name = f"pipeline, {int(clips):,} clips"
            peak = with_si_prefix(x["peak_bytes"], "B")
            reading.append((name, rate(x, "clips"), f"{x['start_s']:.2f} s", peak))
        lines += [
            "",
            columns(reading),
            f"The pipeline has {pipeline['share_of_raw']:.0%} of the raw rate.",
        ]
    if extraction := metrics.get("extraction"):
        lines += ["", f"Extraction: {rate(extraction, 'frames')} frames/s."]
    if training := metrics.get("training"):
        waiting = f"{training['data_wait_share']:.1%} of it waiting for data"
        lines += ["", f"Training: {rate(training, 'clips')} clips/s, {waiting}."]
    return "\n".join(lines)


def bench_step(config: ConfigDict, rounds: int, compiled: bool) -> dict[str, Any]:
    """Measures the speed, FLOPs, compile time and memory of each step, on one microbatch.

    There is no PyTorch baseline on a TPU, or for a model with `matching` or `warping`.

    Args:
        config: The config to time. The batch is cut to one device's microbatch.
        rounds: How many times each step is timed.
        compiled: Whether the baselines include one under `torch.compile`.
    """
    refuse_variant(config, "bench")
    clips = microbatch_size(config, jax.device_count())
    workload = SdmWorkload.of_clips(config, clips, {"optimizer.name": "adamw"})  # as the baselines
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


def matmul_size() -> int:
    return CPU_MATMUL if jax.default_backend() == "cpu" else ACCELERATOR_MATMUL


def matmul_job(dtype: str) -> Job:
    """Returns the job of multiplying two square matrices, whose sides are `matmul_size()`."""
    x = jax.random.normal(jax.random.key(0), (matmul_size(),) * 2, dtype)
    return timing.jax_job(jax.jit(lambda x: matmul(x, x)), x)


def matmul_rate(dtype: str, rounds: int) -> float:
    """Returns the FLOPs per second of `matmul_job`."""
    (seconds,) = timing.warm_up_and_interleave(dict(matmul=matmul_job(dtype)), rounds).values()
    return 2 * matmul_size() ** 3 / statistics.median(seconds)


def torch_device() -> str | None:
    """Returns PyTorch's name for JAX's device, or None if it has none, as for a TPU."""
    return dict(cpu="cpu", gpu="cuda").get(jax.default_backend())


def bench_backbone(config: ConfigDict, rounds: int, baseline: bool = True) -> dict[str, Any]:
    """Measures the frames per second of the config's backbone, with random weights, by dtype."""
    vit, size = architecture(config.features), height_and_width(config.features.image_size)
    rng = np.random.default_rng(0)
    frames = jax.device_put(rng.integers(256, size=(_frames(), *size, 3), dtype=np.uint8))
    shapes = param_shapes(vit)
    params = jax.tree.map(lambda x: jnp.array(rng.standard_normal(x.shape, x.dtype) / 50), shapes)
    ours, flash = {}, config.speed.flash_attention
    for dtype in DTYPES:
        typed = vit.clone(dtype=jnp.dtype(dtype))
        typed = typed.clone(flash=flash and has_flash(jax.devices()[0], typed))
        ours[dtype] = timing.jax_job(jax.jit(typed.apply), {"params": params}, frames)
    left_out = ("parent", "name", "dtype")
    fields = {
        x.name: getattr(vit, x.name) for x in dataclasses.fields(vit) if x.name not in left_out
    }
    with _pytorch(baseline, "Backbone", dict(brightness=0) | fields, frames.shape) as theirs:
        return _compare(ours, theirs, len(frames), rounds)


def bench_embedding(config: ConfigDict, rounds: int, scratch: Path) -> dict[str, Any]:
    """Measures the frames per second of `encode`, by dtype, beside the model's own export.

    The model is the one in `config.init_from`, or else the built-in one. The frames are in memory
    and have the model's size, so no decoding is timed.
    """
    # Imported here, so that the backbone can be timed where no data library is installed.
    from sdm_jax.export import folder
    from sdm_jax.sdm.loading import load

    model = load(config.init_from or None)
    size, rng = height_and_width(model.config.features.image_size), np.random.default_rng(0)
    frames = rng.integers(256, size=(EMBEDDED_CALLS * _frames(), *size, 3), dtype=np.uint8)
    folder.write(model, scratch / "export")
    np.save(scratch / "frames.npy", frames)
    ours = {x: Job(functools.partial(model.with_dtype(x).encode, frames)) for x in DTYPES}
    with _pytorch(
        True, "Embedding", str(scratch / "export"), str(scratch / "frames.npy")
    ) as theirs:
        return _compare(ours, theirs, len(frames), rounds)


def _frames() -> int:
    return CPU_FRAMES if jax.default_backend() == "cpu" else ACCELERATOR_FRAMES


def _pytorch(wanted: bool, name: str, *arguments: Any) -> contextlib.AbstractContextManager[Any]:
    if wanted and (device := torch_device()):
        return remote(f"{JOBS}:{name}", device, *arguments)
    return contextlib.nullcontext()


def _compare(
    ours: dict[str, Job], theirs: Remote | None, frames: int, rounds: int
) -> dict[str, Any]:
    """Returns, for each dtype, the rates of `sdm_jax` and of any `pytorch`, and the `speedup`."""
    jobs = {f"sdm_jax {dtype}": job for dtype, job in ours.items()}
    if theirs:
        jobs |= {f"pytorch {dtype}": theirs.job("encode", dtype) for dtype in ours}
    seconds = timing.warm_up_and_interleave(jobs, rounds)
    rows: dict[str, Any] = {dtype: dict(speedup=None) for dtype in ours}
    for name, timings in seconds.items():
        framework, dtype = name.split()
        rows[dtype][framework] = timing.rate("frames", frames, timings)
    for row in rows.values():
        if theirs:
            row["speedup"] = row["sdm_jax"]["frames_per_s"] / row["pytorch"]["frames_per_s"]
    return rows
