"""SDM's benchmarks: they time the step beside its baselines, and the other parts of a run."""

import copy
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from sdm_jax.data import feeds
from sdm_jax.errors import UserError
from sdm_jax.performance.bench_inference import bench_backbone, bench_embedding
from sdm_jax.performance.remote import require_pytorch
from sdm_jax.reporting.terminal import columns, rate, with_si_prefix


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
        from sdm_jax.performance.bench_step import bench_step

        metrics |= bench_step(config, rounds, compiled)
    if "backbone" in parts:
        metrics["backbone"] = bench_backbone(config, rounds)
    stored = copy.deepcopy(config)  # The config of the parts that read a store
    feed = "features" if config.data.feed == feeds.AUTO else config.data.feed
    feeds.set_feed(stored, feed, jax.default_backend())
    with tempfile.TemporaryDirectory(prefix="sdm-bench-") as scratch:
        if "embedding" in parts:
            metrics["embedding"] = bench_embedding(config, rounds, Path(scratch))
        if "pipeline" in parts:
            from sdm_jax.performance.bench_pipeline import bench_pipeline

            metrics["pipeline"] = bench_pipeline(stored, rounds, Path(scratch, "pipeline"))
        if "extraction" in parts:
            from sdm_jax.performance.bench_run import bench_extraction

            metrics["extraction"] = bench_extraction(stored, rounds, Path(scratch))
        if "training" in parts:
            from sdm_jax.performance.bench_run import bench_training
            from sdm_jax.training.run import train

            metrics["training"] = bench_training(stored, rounds, Path(scratch), train)
    return metrics


def as_text(metrics: dict[str, Any]) -> str:
    """Formats the metrics of `measure`, with the name of their `device`, for the terminal."""
    lines = [f"On {metrics['device']}. Rates are medians, with their range."]
    if steps := metrics.get("steps"):
        title = f"Step of {metrics['batch_size']} clips in {metrics['dtype']}"
        rows: list[tuple[str, ...]] = [
            (title, "Clips/s", "Per clip", "MFU", "Compiling", "Peak memory")
        ]
        rows += [
            (
                name,
                rate(x, "clips"),
                with_si_prefix(x["flops_per_clip"], "FLOP"),
                f"{x['mfu']:.0%}",
                f"{x['compile_s']:.0f} s",
                with_si_prefix(x["peak_bytes"], "B") if x["peak_bytes"] else "unknown",
            )
            for name, x in steps.items()
        ]
        ceiling = with_si_prefix(metrics["matmul_flops_per_s"], "FLOP/s")
        lines += ["", columns(rows), f"MFU is against the fastest bare matmul, {ceiling}."]
        if metrics["speedup"]:
            low, high = metrics["speedup_spread"]
            lines.append(
                f"Speedup: {metrics['speedup']:.2f} over {metrics['fastest_baseline']}, and "
                f"{low:.2f} to {high:.2f} within a round."
            )
    for part in filter(metrics.get, ("backbone", "embedding")):
        rows = [(f"{part.capitalize()}, frames/s", "sdm_jax", "PyTorch", "Speedup")]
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
