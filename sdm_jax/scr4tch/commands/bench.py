"""`sdm bench` for Scr4tch, which has no PyTorch baseline."""

from collections.abc import Sequence
from json import dumps
from typing import Any

import jax
from ml_collections import ConfigDict

from sdm_jax.commands.printing import columns, rate, scaled
from sdm_jax.errors import UserError
from sdm_jax.scr4tch.benchmarks import bench_phases, bench_rasteriser


def run(config: ConfigDict, parts: Sequence[str], rounds: int, no_compile: bool, json: bool) -> int:
    if others := [x for x in parts if x not in ("step", "rasteriser")]:
        raise UserError(f"--parts: Scr4tch has step and rasteriser. Time {others[0]} with SDM.")
    figures: dict[str, Any] = dict(
        backend=jax.default_backend(), device=jax.devices()[0].device_kind
    )
    if "step" in parts:
        figures["steps"] = bench_phases(config, rounds)
    if "rasteriser" in parts:
        figures["rasteriser"] = bench_rasteriser(config, rounds)
    print(dumps(figures) if json else _text(figures))
    return 0


def _text(figures: dict[str, Any]) -> str:
    blocks = [f"On {figures['device']}. Rates are medians, with their range."]
    if steps := figures.get("steps"):
        rows = [
            [
                name,
                rate(x, "clips"),
                scaled(x["flops_per_clip"], "FLOP"),
                f"{x['compile_s']:.0f} s",
                scaled(x["peak_bytes"], "B"),
            ]
            for name, x in steps.items()
        ]
        blocks.append(columns([["Phase", "Clips/s", "Per clip", "Compiling", "Memory"], *rows]))
    if renders := figures.get("rasteriser"):
        rows = [
            [
                f"{x['renderer']}, {x['gaussians']:,} Gaussians on {x['side']}² pixels",
                rate(x, "renders"),
                scaled(x["peak_bytes"], "B"),
                f"{x['difference']:.1e}",
                str(x["overflow"]),
            ]
            for x in renders
        ]
        header = ["Render and gradient", "Renders/s", "Memory", "From dense", "Overflow"]
        blocks.append(columns([header, *rows]))
    return "\n\n".join(blocks)
