"""Times each phase's step, and the rasteriser beside the dense renderer, on one device."""

import copy
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from sdm_jax.errors import UserError
from sdm_jax.performance import timing
from sdm_jax.performance.timing import compile_step
from sdm_jax.reporting.terminal import columns, rate, with_si_prefix
from sdm_jax.scr4tch import geometry, scene
from sdm_jax.scr4tch.geometry import Camera
from sdm_jax.scr4tch.model import FOCAL
from sdm_jax.scr4tch.parts import Phase
from sdm_jax.scr4tch.rasteriser import Gaussians, Rasteriser, Rendered, render_densely
from sdm_jax.scr4tch.workload import Scr4tchWorkload
from sdm_jax.training.sharding import microbatch_size
from sdm_jax.training.workload import device_bytes

# The renderers are timed at these image sizes. The second has ten times the pixels and Gaussians.
SIDES = (24, 76)

log = logging.getLogger(__name__)


def measure(
    config: ConfigDict, parts: Sequence[str], rounds: int, compiled: bool
) -> dict[str, Any]:
    """Runs the benchmarks that `parts` names, and returns their metrics.

    Args:
        config: The config to time.
        parts: Either or both of "step" and "rasteriser".
        rounds: How many times each is timed.
        compiled: Unused, since Scr4tch has no PyTorch baseline.

    Raises:
        UserError: If `parts` names any other benchmark.
    """
    if others := [x for x in parts if x not in ("step", "rasteriser")]:
        raise UserError(f"--parts: Scr4tch has step and rasteriser. Time {others[0]} with SDM.")
    metrics: dict[str, Any] = {}
    if "step" in parts:
        metrics["steps"] = bench_phases(config, rounds)
    if "rasteriser" in parts:
        metrics["rasteriser"] = bench_rasteriser(config, rounds)
    return metrics


def as_text(metrics: dict[str, Any]) -> str:
    """Formats the metrics of `measure`, with the name of their `device`, for the terminal."""
    blocks = [f"On {metrics['device']}. Rates are medians, with their range."]
    if steps := metrics.get("steps"):
        blocks.append(timing.steps_table("Phase", steps))
    if renders := metrics.get("rasteriser"):
        rows = [
            [
                f"{x['renderer']}, {x['gaussians']:,} Gaussians on {x['side']}² pixels",
                rate(x, "renders"),
                with_si_prefix(x["peak_bytes"], "B"),
                f"{x['difference']:.1e}",
                str(x["overflow"]),
            ]
            for x in renders
        ]
        header = ["Render and gradient", "Renders/s", "Memory", "From dense", "Overflow"]
        blocks.append(columns([header, *rows]))
    return "\n\n".join(blocks)


def bench_phases(config: ConfigDict, rounds: int) -> dict[str, dict[str, Any]]:
    """Times the training step of each phase, on one microbatch of one device."""
    config, rows, jobs = copy.deepcopy(config), {}, {}
    config.batch_size = microbatch_size(config, jax.device_count())
    config.mesh.fsdp = config.speed.accumulate = 1
    for phase in Phase:
        name = phase.name.lower()
        log.info("Compiling %s", name)
        workload = Scr4tchWorkload.in_phase(config, jax.devices()[:1], phase)
        jobs[name], rows[name] = compile_step(workload)
    seconds = timing.warm_up_and_interleave(jobs, rounds)
    return {x: row | timing.rate("clips", config.batch_size, seconds[x]) for x, row in rows.items()}


def bench_rasteriser(config: ConfigDict, rounds: int) -> list[dict[str, Any]]:
    """Times a render with its gradient, by the tiled rasteriser and by the dense renderer.

    The scene has the config's number of contexts, placed as at the start of training.
    """
    rows, jobs = {}, {}
    for side in SIDES:
        inputs = _initial_scene(side, config.model.contexts)
        renderers: dict[str, Callable[..., Rendered]] = dict(
            dense=functools.partial(render_densely, height=side, width=side),
            tiled=Rasteriser(side, side, **config.rasteriser),
        )
        images = []
        for name, render in renderers.items():
            log.info("Compiling the %s renderer at %d pixels", name, side)
            program = _with_gradient(render).lower(*inputs).compile()
            _, view = program(*inputs)
            images.append(view.colour)
            key = f"{name} {side}"
            rows[key] = dict(
                renderer=name,
                side=side,
                gaussians=len(inputs[0].means),
                peak_bytes=device_bytes(program),
                difference=float(jnp.abs(view.colour - images[0]).max()),
                overflow=int(view.overflow),
            )
            jobs[key] = timing.jax_job(program, *inputs)
    seconds = timing.interleave(jobs, rounds)
    return [row | timing.rate("renders", 1, seconds[key]) for key, row in rows.items()]


def _initial_scene(side: int, contexts: int) -> tuple[Gaussians, Camera]:
    """Returns noise Gaussians at uneven depths from a row of cameras, and a camera between them."""
    rng = np.random.default_rng(0)
    rotations = jnp.tile(geometry.IDENTITY_QUATERNION, (contexts + 1, 1))
    centres = jnp.outer(jnp.append(jnp.linspace(-1, 1, contexts), 0.2), jnp.array([0.05, 0.02, 0]))
    cameras = Camera(rotations, centres, jnp.full(contexts + 1, FOCAL))
    outputs, frames = (rng.random((contexts, side, side, x), np.float32) for x in (12, 3))
    return jax.jit(scene.place)(outputs - 0.5, frames, cameras.at(np.s_[:-1])), cameras.at(-1)


def _with_gradient(render: Callable[..., Rendered]) -> Any:
    def loss(gaussians: Gaussians, camera: Camera) -> tuple[jax.Array, Rendered]:
        view = render(gaussians, camera)
        return jnp.square(view.colour).mean(), view

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))
