"""`sdm bench`: times the step beside its baselines, and the other parts of a run."""

import importlib.util
import os
import tempfile
from collections.abc import Sequence
from json import dumps
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from sdm_jax.commands.printing import columns, rate, scaled
from sdm_jax.errors import UserError


def run(config: ConfigDict, parts: Sequence[str], rounds: int, no_compile: bool, json: bool) -> int:
    """Each part's libraries are imported only for it: the step's needs no data library."""
    if "rasteriser" in parts:
        raise UserError("--parts: only Scr4tch has a rasteriser. Give --config scr4tch_quick.")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
    figures: dict[str, Any] = dict(
        backend=jax.default_backend(), device=jax.devices()[0].device_kind
    )
    if "step" in parts:
        if not importlib.util.find_spec("torch"):
            raise UserError("The baselines need PyTorch. Run `pip install 'sdm-jax[torch]'`.")
        from sdm_jax.performance.bench_step import bench_step

        figures |= bench_step(config, rounds, compiled=not no_compile)
    with tempfile.TemporaryDirectory(prefix="sdm-bench-") as scratch:
        if "pipeline" in parts:
            from sdm_jax.performance.bench_pipeline import bench_pipeline

            figures["pipeline"] = bench_pipeline(config, rounds, Path(scratch, "pipeline"))
        if "extraction" in parts:
            from sdm_jax.performance.bench_run import bench_extraction

            figures["extraction"] = bench_extraction(config, rounds, Path(scratch))
        if "training" in parts:
            from sdm_jax.commands import train
            from sdm_jax.performance.bench_run import bench_training

            figures["training"] = bench_training(config, rounds, Path(scratch), train.run)
    print(dumps(figures) if json else _text(figures))
    return 0


def _text(figures: dict[str, Any]) -> str:
    lines = [f"On {figures['device']}. Rates are medians, with their range."]
    if steps := figures.get("steps"):
        title = f"Step of {figures['batch_size']} clips in {figures['dtype']}"
        rows = [(title, "Clips/s", "Per clip", "MFU", "Compiling", "Peak memory")]
        rows += [
            (
                name,
                rate(x, "clips"),
                scaled(x["flops_per_clip"], "FLOP"),
                f"{x['mfu']:.0%}",
                f"{x['compile_s']:.0f} s",
                scaled(x["peak_bytes"], "B") if x["peak_bytes"] else "unknown",
            )
            for name, x in steps.items()
        ]
        ceiling = scaled(figures["matmul_flops_per_s"], "FLOP/s")
        lines += ["", columns(rows), f"MFU is against the fastest bare matmul, {ceiling}."]
        if figures["speedup"]:
            lines.append(f"Speedup: {figures['speedup']:.2f} over {figures['fastest_baseline']}.")
    if pipeline := figures.get("pipeline"):
        reading = [
            (
                f"Reading {scaled(pipeline['bytes_per_clip'], 'B')} clips",
                "Clips/s",
                "Start",
                "Memory",
            ),
            ("raw preadv", rate(pipeline["raw"], "clips"), "", ""),
            *(
                (
                    f"pipeline, {int(clips):,} clips",
                    rate(x, "clips"),
                    f"{x['start_s']:.2f} s",
                    scaled(x["peak_bytes"], "B"),
                )
                for clips, x in pipeline["by_clips"].items()
            ),
        ]
        lines += [
            "",
            columns(reading),
            f"The pipeline has {pipeline['share_of_raw']:.0%} of the raw rate.",
        ]
    if extraction := figures.get("extraction"):
        lines += ["", f"Extraction: {rate(extraction, 'frames')} frames/s."]
    if training := figures.get("training"):
        waiting = f"{training['data_wait_share']:.1%} of it waiting for data"
        lines += ["", f"Training: {rate(training, 'clips')} clips/s, {waiting}."]
    return "\n".join(lines)
