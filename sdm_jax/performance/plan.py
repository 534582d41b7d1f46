"""Finds what a run will need, by tracing its step and perhaps compiling it."""

import itertools
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from sdm_jax.data.batch import count_bytes
from sdm_jax.data.feeds import planned_frames
from sdm_jax.files import named_errors, write_atomically
from sdm_jax.performance import counting, durations, h100
from sdm_jax.reporting.terminal import stage
from sdm_jax.training.sharding import microbatch_size
from sdm_jax.training.workload import Workload, device_bytes

CORES = 64


def plan(
    workload: Workload,
    rate: float | None,
    disk: float,
    compile: bool = True,
    cores: int = CORES,
    hlo: Path | None = None,
) -> dict[str, Any]:
    """Returns the FLOPs, memory, communication, storage and hours that a run will need.

    A step that is compiled for a GPU also gets the figures of `h100.census`.

    Args:
        workload: The run's training step on its devices.
        rate: The clips per second that each device is expected to train on. By default, it is
            modelled for an H100: from the kernels if there are any, and otherwise from the FLOPs.
        disk: The bytes per second that the disks can read in all.
        compile: Whether the memory is found by compiling the step, or else roughly estimated.
        cores: The number of CPU cores that prepare the data.
        hlo: A file for the text of the compiled step.
    """
    config, mesh, rate_from = workload.config, workload.mesh, "given" if rate else "flops"
    with stage("Counting FLOPs"):
        flops = counting.flops_per_clip(workload)
    found = _compiled(workload, hlo) if compile else {}
    memory = found.pop("bytes_per_device") if compile else sum(estimated_bytes(workload))
    if found and not rate:
        rate, rate_from = config.batch_size / mesh.size / found["model_seconds"], "kernels"
    rate = rate or durations.default_rate(sum(flops.values()))
    frames, uncounted = planned_frames(config)
    feeds = {
        feed: dict(
            store_bytes=round(frames * stored),
            read_bytes_per_s=read * config.data.frames * rate * mesh.size,
        )
        for feed, (read, stored) in workload.feeds.items()
    }
    state, feed = workload.trainer.shapes, config.data.feed
    work = workload.backbone_flops, sum(flops.values()) - flops.get("backbone", 0)
    return dict(
        backend=mesh.devices.flat[0].platform,
        devices=mesh.size,
        params=sum(x.size for x in jax.tree.leaves(state.params)),
        flops_per_clip=sum(flops.values()),
        flops_by_stage=flops,
        counted_flops=sum(flops.values()) * config.batch_size / mesh.size,
        skips_unneeded_work=workload.skips_unneeded_work,
        bytes_per_device=memory,
        compiled=compile,
        state_bytes_per_device=_bytes_per_device(state),
        collective_bytes_per_device=counting.bytes_sent(workload.plain.traced.jaxpr.jaxpr, mesh),
        **found,
        clips_per_s_per_device=rate,
        rate_from=rate_from,
        stages=durations.stages(config, work, workload.feeds[feed], rate, mesh.size, disk, cores),
        feed=feed,
        **feeds[feed],
        sources_not_counted=uncounted,
        feeds=feeds,
        recommended_feed=_recommended(config, feeds, disk),
    )


def estimated_bytes(workload: Workload) -> tuple[int, int]:
    """Returns a device's bytes of arguments and gradients, and those kept for the backward pass."""
    state, batch, *constants = workload.shapes
    clips = microbatch_size(workload.config, workload.mesh.size)
    microbatch = jax.tree.map(lambda x: x.update(shape=(clips, *x.shape[1:])), batch)

    def kept(params: Any, *inputs: Any) -> Any:
        return jax.vjp(lambda x: workload.learner.loss(x, *inputs), params)[1]

    unsharded = jax.tree.map(
        lambda x: x.update(sharding=None), (state.params, microbatch, *constants)
    )
    residuals = jax.eval_shape(kept, *unsharded)
    return _bytes_per_device(workload.shapes) + count_bytes(state.params), count_bytes(residuals)


def _compiled(workload: Workload, hlo: Path | None) -> dict[str, Any]:
    """Returns the compiled step's `bytes_per_device` and, for a GPU, the census of its kernels."""
    with stage("Compiling the step"):
        step = workload.traced.lower().compile()
    if hlo:
        with named_errors(hlo, "--hlo"):
            write_atomically(hlo, str(step.as_text()).encode())
    if workload.mesh.devices.flat[0].platform != "gpu":
        return dict(bytes_per_device=device_bytes(step))
    renderers: list[Any] = []
    for name, traced in workload.rendering().items():
        with stage(f"Compiling the renderer of {name} scenes"):
            renderers.append(traced.lower().compile())
    # A renderer's textures stay on the device. Its other buffers are gone before the step runs.
    textures = sum(x.memory_analysis().argument_size_in_bytes for x in renderers)
    drawn = (x._replace(stage="rendering") for r in renderers for x in h100.kernels(r.as_text()))
    census = h100.census(itertools.chain(h100.kernels(str(step.as_text())), drawn))
    return census | dict(bytes_per_device=device_bytes(step) + textures)


def _bytes_per_device(shapes: Any) -> int:
    return count_bytes(
        jax.tree.map(lambda x: x.update(shape=x.sharding.shard_shape(x.shape)), shapes)
    )


def _recommended(config: ConfigDict, feeds: dict[str, dict[str, Any]], disk: float) -> str:
    """Returns "features", unless the disks are too slow for them and frames would help."""
    if "features" not in feeds:
        return "frames"
    features, images = (feeds[x]["read_bytes_per_s"] for x in ("features", "frames"))
    frames_help = images < features and not config.features.projection
    return "frames" if features > disk and frames_help else "features"
