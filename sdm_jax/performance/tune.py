"""Checks, tunes and measures a config on this host's devices, with no data and no network."""

import dataclasses
import shlex
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from sdm_jax.errors import UserError, first_line
from sdm_jax.labels import Label
from sdm_jax.performance import bench_sdm, counting, h100, profiling, trials
from sdm_jax.performance.bench_sdm import bench_backbone, torch_device
from sdm_jax.performance.remote import has_pytorch
from sdm_jax.performance.trials import Outcome, Trial
from sdm_jax.reporting.terminal import columns, stage, with_si_prefix
from sdm_jax.sdm.learner import Learner
from sdm_jax.sdm.workload import SdmWorkload
from sdm_jax.training.sharding import microbatch_size
from sdm_jax.training.step import op_by_op
from sdm_jax.training.workload import RunningStep, device_bytes

BASELINE_CLIPS = 32  # at most, in the steps that share one device with PyTorch's

PLAIN, CUDNN = "plain attention", "cuDNN attention"
# These relative errors pass. They allow for bfloat16, which a TPU uses for float32 products too.
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 0.01, 0.05


def tune(
    config: ConfigDict, folder: Path, rounds: int, compiled: bool
) -> Iterator[tuple[str, Any]]:
    """Yields the name and the figures of each part as it ends.

    Args:
        config: A config of SDM.
        folder: The folder for the trace of the fastest step.
        rounds: How many times each thing is timed.
        compiled: Whether PyTorch's steps include one under `torch.compile`, which takes minutes.
    """
    workload = SdmWorkload(config, jax.devices())
    with stage("Checking the loss and its gradients against the CPU's"):
        agreement = check_agreement(workload)
    yield "agreement", agreement
    needed = Trial()
    if CUDNN in agreement and not agreement[CUDNN]["agrees"]:
        needed = Trial({"speed.flash_attention": False})
        workload = workload.changed(needed.overrides)

    # This comes before the larger steps, since JAX never returns a GPU's memory for PyTorch to use.
    with stage("Timing the step and the backbone beside PyTorch"):
        beside = _beside_pytorch(workload.config, rounds, compiled)
    yield "pytorch", beside

    with stage("Compiling and timing each setting"):
        outcomes, best = trials.search(workload, rounds)
    yield "trials", [_row(x, needed) for x in outcomes]
    assert best.step
    flops = sum(counting.flops_per_clip(best.step.workload).values())
    ceiling = bench_sdm.matmul_rate(config.model.dtype, rounds)
    figures = dict(
        flops_per_clip=flops,
        matmul_flops_per_s=ceiling,
        mfu=best.clips_per_s / workload.mesh.size * flops / ceiling,
        step_seconds=config.batch_size / best.clips_per_s,
        model_seconds=_modelled_seconds(best.step),
        hours=config.steps * config.batch_size / best.clips_per_s / 3600,
    )
    yield "best", _row(best, needed) | figures

    with stage("Timing the copy to a device, and steps through each feed"):
        fed = _feeding(best.step, best.trial.xla, rounds)
    yield "feeds", fed

    with stage("Tracing the fastest step"):
        try:
            profiling.trace_step(best.step, folder)
            profile = profiling.profile(best.step.workload, folder, read_data=False)
        except (RuntimeError, ValueError) as error:  # A machine may deny access to the profiler.
            profile = dict(error=first_line(error))
    yield "profile", profile


def _row(outcome: Outcome, needed: Trial) -> dict[str, Any]:
    trial = needed | outcome.trial
    flags = (
        f"--{key}={str(x).lower() if isinstance(x, bool) else x}" for key, x in trial.xla.items()
    )
    row = dict(overrides=trial.overrides, xla_flags=" ".join(flags))
    if not outcome.step:
        return row | dict(error=outcome.error)
    speed = dict(clips_per_s=outcome.clips_per_s, ratio=outcome.ratio)
    return row | speed | dict(peak_bytes=device_bytes(outcome.step.program))


def _modelled_seconds(step: RunningStep) -> float | None:
    """Returns what `sdm plan --target h100` would say of this very program, if it is a GPU's."""
    if jax.default_backend() != "gpu":
        return None
    return h100.census(h100.kernels(str(step.program.as_text())))["model_seconds"]


def _feeding(step: Any, options: dict[str, Any], rounds: int) -> dict[str, Any]:
    try:
        from sdm_jax.performance import bench_data  # It alone needs the data libraries.

        copy = bench_data.time_copy(step.workload, rounds)
        return dict(copy_bytes_per_s=copy, by_feed=bench_data.time_feeds(step, options, rounds))
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        return dict(error=first_line(error))


def _beside_pytorch(config: ConfigDict, rounds: int, compiled: bool) -> dict[str, Any]:
    """Runs the benchmarks of the step and the backbone, or says why there is no baseline."""
    metrics: dict[str, Any] = dict(device=jax.devices()[0].device_kind)
    baseline = has_pytorch() and torch_device() is not None
    clips = min(microbatch_size(config, jax.device_count()), BASELINE_CLIPS)
    try:
        metrics["backbone"] = bench_backbone(config, rounds, baseline)
        if baseline:
            smaller = SdmWorkload.of_clips(config, clips * jax.device_count()).config
            metrics |= bench_sdm.bench_step(smaller, rounds, compiled)
        else:
            metrics["error"] = "PyTorch is not installed, or does not run on this device."
    except (RuntimeError, ValueError) as error:  # The later parts do not depend on this one.
        metrics["error"] = first_line(error)
    return metrics


def as_text(part: str, figures: Any) -> str:
    """Formats one of the parts that `tune` yields."""
    if part == "pytorch":
        note = f"\nThe comparison is incomplete. {figures['error']}" if "error" in figures else ""
        return bench_sdm.as_text(figures) + note
    if "error" in figures:
        return f"The {part} could not be timed. {figures['error']}"
    formats: dict[str, Any] = dict(agreement=_agreement, trials=_trials, best=_best, feeds=_feeds)
    return formats.get(part, profiling.as_text)(figures)


def _agreement(rows: dict[str, dict[str, Any]]) -> str:
    lines = [("Against the CPU in float32", "Result", "Loss error", "Largest gradient error")]
    for name, x in rows.items():
        if "error" in x:
            lines.append((name, "FAILED", "", x["error"]))
            continue
        loss, gradient = (
            "not finite" if x[key] is None else f"{x[key]:.3%}"
            for key in ("loss_error", "gradient_error")
        )
        lines.append(
            (name, "agrees" if x["agrees"] else "DIFFERS", loss, f"{gradient}, in {x['part']}")
        )
    untried = "" if CUDNN in rows else "\nThis device or this model cannot use cuDNN attention."
    return columns(lines) + untried


def _trials(rows: list[dict[str, Any]]) -> str:
    lines = [("Setting", "Clips/s", "Ratio", "Memory per device")]
    for x in rows:
        name = " ".join([*_flags(x), x["xla_flags"]]).strip() or "as it is"
        if "error" in x:
            lines.append((name, "failed", "", x["error"]))
        else:
            memory = with_si_prefix(x["peak_bytes"], "B")
            lines.append((name, with_si_prefix(x["clips_per_s"]), f"{x['ratio']:.2f}", memory))
    return f"{columns(lines)}\nAnother batch size gives another result, so it is never chosen."


def _best(x: dict[str, Any]) -> str:
    devices, ceiling = jax.device_count(), with_si_prefix(x["matmul_flops_per_s"], "FLOP/s")
    speed = (with_si_prefix(x["clips_per_s"] / n) for n in (1, devices))
    modelled = "no modelled time, which needs a GPU's program (see `sdm plan --target h100`)"
    if x["model_seconds"]:
        modelled = f"{x['model_seconds'] * 1e3:,.1f} ms modelled for an H100"
    xla = f"XLA_FLAGS={shlex.quote(x['xla_flags'])}" if x["xla_flags"] else "none"
    rows = [
        ("Best overrides", " ".join(_flags(x)) or "none"),
        ("Best XLA flags", xla),
        ("Clips/s", "{} in all, and {} per device".format(*speed)),
        ("One step", f"{x['step_seconds'] * 1e3:,.1f} ms measured, and {modelled}"),
        ("MFU", f"{x['mfu']:.0%} of a bare matmul's {ceiling}"),
        ("Peak memory", f"{with_si_prefix(x['peak_bytes'], 'B')} per device, as compiled"),
        ("The whole run", f"{x['hours']:,.1f} hours, if the disks keep up (see `sdm plan`)"),
    ]
    return columns(rows)


def _feeds(x: dict[str, Any]) -> str:
    rows: list[tuple[str, ...]] = [("Feed", "Clips/s", "On one fixed batch")]
    for name, row in x["by_feed"].items():
        rows.append((name, *(with_si_prefix(row[f"{k}clips_per_s"]) for k in ("", "step_"))))
    whole, pieces = (with_si_prefix(rate, "B/s") for rate in x["copy_bytes_per_s"].values())
    return f"{columns(rows)}\nFeatures reach a device at {whole} whole, and {pieces} in pieces."


def _flags(row: dict[str, Any]) -> list[str]:
    return [f"--config.{key}={str(x).lower()}" for key, x in row["overrides"].items()]


def check_agreement(workload: SdmWorkload) -> dict[str, dict[str, Any]]:
    """Compares the workload's first device with the CPU, on one random clip of each label.

    Returns:
        A row for plain attention and, if the device and the model allow it, one for cuDNN's. Each
        says whether it `agrees`, and has either the figures of `compare` or an `error`.
    """
    try:
        cpu = jax.devices("cpu")[0]
    except RuntimeError as error:
        raise UserError(
            "JAX_PLATFORMS: leaves out the CPU, which is the reference. Unset it."
        ) from error
    with_flash = {"speed.flash_attention": True, "deterministic": False}
    few = SdmWorkload.of_clips(workload.config, len(Label), with_flash)
    # The head has its full size, so that the loss depends on the prediction.
    learner = dataclasses.replace(few.learner, pattern=tuple(Label), head_gain=1.0)
    learners = {PLAIN: _with(learner, flash=False)}
    if learner.model.flash or (learner.vit.flash and few.config.data.feed == "frames"):
        learners[CUDNN] = learner
    batch = few.random_batch()._replace(labels=np.array(list(Label), np.int32))
    arguments = (op_by_op(learner.init, jax.random.key(0)), batch, *few.random_constants())

    def run(learner: Learner, device: Any) -> Any:
        loss_and_gradients = jax.jit(jax.value_and_grad(learner.loss))
        return jax.device_get(loss_and_gradients(*jax.device_put(arguments, device)))

    rows = {}
    with ThreadPoolExecutor() as pool:  # The programs compile at the same time.
        expected = pool.submit(run, _with(learner, flash=False, dtype=jnp.float32), cpu)
        found = {name: pool.submit(run, x, jax.devices()[0]) for name, x in learners.items()}
        for name, result in found.items():
            if failure := result.exception():
                rows[name] = dict(agrees=False, error=first_line(failure))
            else:
                rows[name] = compare(result.result(), expected.result())
    return rows


def compare(found: tuple[Any, Any], expected: tuple[Any, Any]) -> dict[str, Any]:
    """Compares two pairs of a loss and its gradients.

    Returns:
        Whether they agree, the relative `loss_error`, and the largest relative `gradient_error` of
        any part of the model, with the name of that `part`. An error that is not finite is None.
    """
    errors = {}
    for part, gradient in expected[1].items():
        ours, truth = (
            np.hstack([*map(np.ravel, jax.tree.leaves(x))]) for x in (found[1][part], gradient)
        )
        errors[part] = float(np.linalg.norm(ours - truth) / (np.linalg.norm(truth) + 1e-30))
    worst = max(errors, key=lambda part: np.nan_to_num(errors[part], nan=np.inf))
    figures = dict(loss_error=abs(float(found[0] / expected[0]) - 1), gradient_error=errors[worst])
    agrees = figures["loss_error"] <= LOSS_TOLERANCE and errors[worst] <= GRADIENT_TOLERANCE
    finite = {name: x if np.isfinite(x) else None for name, x in figures.items()}
    return dict(agrees=agrees, part=worst, **finite)


def _with(learner: Learner, **fields: Any) -> Learner:
    model, vit = learner.model.clone(**fields), learner.vit.clone(**fields)
    return dataclasses.replace(learner, model=model, vit=vit)
