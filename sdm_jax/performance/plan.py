"""What a run will need, found by tracing and compiling its step."""

from typing import Any

import jax
from ml_collections import ConfigDict

from sdm_jax.data.batch import count_bytes
from sdm_jax.data.shares import RENDERED, shares
from sdm_jax.performance import counting
from sdm_jax.training.workload import Workload, device_bytes

# Seconds of video that a store keeps of the public sets, held-out videos too: count times length.
SECONDS = dict(ssv2=(168_913 + 24_777) * 4, dl3dv=7_000 * 69)


def plan(workload: Workload, rate: float, disk: float) -> dict[str, Any]:
    """For `rate` clips/s per device, and disks that read `disk` bytes/s in all."""
    config, mesh = workload.config, workload.mesh
    frames, uncounted = _stored_frames(config)
    feeds = {
        feed: dict(
            store_bytes=round(frames * stored),
            read_bytes_per_s=read * config.data.frames * rate * mesh.size,
        )
        for feed, (read, stored) in workload.feeds.items()
    }
    flops = counting.flops_per_clip(workload)
    state = workload.trainer.shapes
    return dict(
        backend=mesh.devices.flat[0].platform,
        devices=mesh.size,
        params=sum(x.size for x in jax.tree.leaves(state.params)),
        flops_per_clip=sum(flops.values()),
        flops_by_stage=flops,
        skips_unneeded_work=workload.skips_unneeded_work,
        bytes_per_device=device_bytes(workload.traced.lower().compile()),
        state_bytes_per_device=count_bytes(
            jax.tree.map(lambda x: x.update(shape=x.sharding.shard_shape(x.shape)), state)
        ),
        collective_bytes_per_device=counting.bytes_sent(workload.traced.jaxpr.jaxpr, mesh),
        **feeds[config.data.feed],
        sources_not_counted=uncounted,
        feeds=feeds,
        recommended_feed=_recommended(config, feeds, disk),
    )


def _recommended(config: ConfigDict, feeds: dict[str, dict[str, Any]], disk: float) -> str:
    if "features" not in feeds:
        return "frames"
    features, images = (feeds[x]["read_bytes_per_s"] for x in ("features", "frames"))
    frames_help = images < features and not config.features.projection
    return "frames" if features > disk and frames_help else "features"


def _stored_frames(config: ConfigDict) -> tuple[float, list[str]]:
    """An estimate, and the sources whose size only their files could tell."""
    frames, uncounted = 0.0, []
    for name in shares(config):
        if name in SECONDS:
            frames += SECONDS[name] * config.features.fps
        elif name in RENDERED and not (options := config.data[name]).get("folder"):
            frames += (options.clips + options.validation_clips) * options.frames
        else:
            uncounted.append(name)
    return frames, uncounted
