"""Finds what a run will need, by tracing its step and perhaps compiling it.

The hours and the disk space of each stage are modelled. No real run has checked them.
"""

import itertools
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from sdm_jax.data.batch import count_bytes
from sdm_jax.data.feeds import SECONDS, planned_frames
from sdm_jax.data.shares import shares
from sdm_jax.files import named_errors, write_atomically
from sdm_jax.performance import counting, h100
from sdm_jax.reporting.terminal import stage
from sdm_jax.training.sharding import microbatch_size
from sdm_jax.training.workload import Workload, device_bytes
from sdm_jax.video.sizes import longer_side

CORES = 64

# `h100.py` gives the paper's step this many FLOPs per second, and so any step that is not compiled.
SUSTAINED_FLOPS = 280e12
TOP_RATE = 2_000.0  # clips per second and device; launching kernels would limit a smaller model
# These were measured on one core, for one frame from Kubric with 224² pixels of 64 rays each.
RENDER_SECONDS, RENDER_BYTES = 9.3, 113e3
DECODE_SECONDS = 0.02  # an assumption: on one core, for each frame that is kept
PROBED_FRAMES = 7  # in the longest clip of a probe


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
    rate = rate or default_rate(sum(flops.values()))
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
        stages=stages(config, work, workload.feeds[feed], rate, mesh.size, disk, cores),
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


def default_rate(flops_per_clip: float) -> float:
    """Returns the clips per second to expect of one H100, to two digits."""
    return min(float(f"{SUSTAINED_FLOPS / max(flops_per_clip, 1):.2g}"), TOP_RATE)


def stages(
    config: ConfigDict,
    flops: tuple[float, float],
    frame_bytes: tuple[int, int],
    rate: float,
    devices: int,
    disk: float,
    cores: int,
) -> dict[str, dict[str, Any]]:
    """Returns each stage's `hours`, what it is `limited_by`, and the `bytes` that it writes.

    Args:
        config: The run's config, whose feed is settled.
        flops: Those of the backbone for one frame, and those of the model's step for one clip.
        frame_bytes: The bytes of one frame that training reads, and those that the store holds.
        rate: The clips per second of each device, if it never waits for data.
        devices: The number of devices.
        disk: The bytes per second that the disks can read or write in all.
        cores: The number of CPU cores that render and decode.
    """
    found, (read, stored), (backbone, model) = {}, frame_bytes, flops

    def extraction(frames: float) -> dict[str, float]:
        encoded = frames * backbone * (config.data.feed == "features")
        return dict(
            cores=frames * DECODE_SECONDS / cores,
            devices=encoded / SUSTAINED_FLOPS / devices,
            disks=frames * stored / disk,
        )

    probed_scenes = 0
    if "kubric" in shares(config) and not (kubric := config.data.kubric).folder:
        probed_scenes = config.probe.kubric.clips + config.probe.kubric.test_clips
        frames = (kubric.clips + kubric.validation_clips + probed_scenes) * kubric.frames
        area = frames * (longer_side(config.features.image_size) / 224) ** 2
        seconds = area * RENDER_SECONDS * kubric.samples / 64
        found["render"] = _slowest(area * RENDER_BYTES, cores=seconds / cores)
    if frames := planned_frames(config)[0]:
        found["extract"] = _slowest(frames * stored, **extraction(frames))
    clips = config.steps * config.batch_size
    reading = clips * config.data.frames * read / disk if frames else 0
    found["train"] = _slowest(0, devices=clips / rate / devices, disks=reading)
    if "probe" in config:
        probe = config.probe
        ray_cast = probe.synthetic.clips + probe.synthetic.test_clips
        frames = ray_cast * probe.synthetic.frames + probed_scenes * config.data.kubric.frames
        clips = ray_cast + probed_scenes + SECONDS["ssv2"] / 4 * ("ssv2" in shares(config))
        # One device runs the model forwards at every context length, in float32 at half the rate.
        transitions = sum(n - 1 for n in (*probe.frames, config.data.frames))
        work = PROBED_FRAMES * backbone * (config.data.feed == "frames")
        work += 2 * transitions * model / 3 / (config.data.frames - 1)
        limits = extraction(frames) | dict(devices=clips * work / SUSTAINED_FLOPS)
        found["probe"] = _slowest(frames * stored, **limits)
    return found


def _slowest(written: float, **seconds: float) -> dict[str, Any]:
    limit = max(seconds, key=seconds.__getitem__)
    return dict(hours=seconds[limit] / 3600, limited_by=limit, bytes=round(written))
