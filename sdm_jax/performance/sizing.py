"""Fits a run of SDM to its devices before it starts, and says if a CPU is too slow for it."""

import logging
from typing import Any

import jax
from ml_collections import ConfigDict

from sdm_jax.backbones.architectures import map_shape
from sdm_jax.backbones.backbone import Backbone
from sdm_jax.config import chosen_keys, flatten
from sdm_jax.data.feeds import host_bytes
from sdm_jax.performance import bench_sdm, counting, plan, timing
from sdm_jax.sdm.workload import SdmWorkload

# The estimate of a step's memory may be this much of a device's, or of the host's. A CPU needs
# about twice the estimate, for the float32 copies of its products' operands.
DEVICE_SHARE, CPU_SHARE = 0.9, 0.3
# A step that would fit with this many times the bytes of its maps is not worth tracing,
SURELY_FITS = 4_000
LARGE = 32e9  # unless that is more than this, since it may then be too slow for a CPU.
SLOW_FLOPS = 50e9  # A CPU is too slow for a model that needs more for each clip.
# On such a CPU, the default evaluations and readouts would each add hours to a short trial.
LESS_WORK = {"eval_at_start": False, "eval_clips": 8, "readouts.fit": False}

log = logging.getLogger(__name__)


def fit_to_devices(config: ConfigDict, earlier: dict[str, Any] | None, backbone: Backbone) -> None:
    """Sets `speed.accumulate` and, on a slow CPU, the keys in LESS_WORK, unless the user has.

    Args:
        config: A config whose feed is settled.
        earlier: The record of the run that is being resumed, if any.
        backbone: The run's backbone.
    """
    patches, channels = map_shape(config.features, backbone.vit)
    clips, memory = config.batch_size // jax.device_count(), _device_bytes()
    numbers = clips * config.data.frames * patches * max(channels, config.model.width)
    if SURELY_FITS * numbers < min(memory, LARGE):
        return
    chosen, workload = chosen_keys(config), SdmWorkload(config, jax.devices(), vit=backbone.vit)
    if "speed.accumulate" not in chosen:
        if earlier and earlier["devices"] == jax.device_count():
            config.speed.accumulate = earlier["config"]["speed"]["accumulate"]
        else:
            config.speed.accumulate = fewest_microbatches(workload, memory)
        if (count := config.speed.accumulate) > 1:
            log.info("To fit its memory, a device takes %d clips at a time.", clips // count)
    if jax.default_backend() != "cpu":
        return
    if (flops := sum(counting.flops_per_clip(workload).values())) > SLOW_FLOPS:
        values = flatten(earlier["config"]) if earlier else LESS_WORK
        unset = {key: values[key] for key in LESS_WORK if key not in chosen}
        config.update_from_flattened_dict(unset)
        for key, value in unset.items():
            log.info("On this CPU, config.%s is %s unless you set it.", key, value)
        _warn_of_time(config, flops)


def fewest_microbatches(workload: SdmWorkload, memory: float) -> int:
    """Returns the fewest equal parts of a device's clips whose step fits in `memory` bytes."""
    clips = workload.config.batch_size // workload.mesh.size
    fixed, kept = plan.estimated_bytes(workload)
    counts = (n for n in range(1, clips) if clips % n == 0 and fixed + kept / n <= memory)
    return next(counts, clips)


def _device_bytes() -> float:
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return DEVICE_SHARE * limit
    return CPU_SHARE * host_bytes() / jax.local_device_count()


def _warn_of_time(config: ConfigDict, flops_per_clip: float) -> None:
    rate = bench_sdm.matmul_rate(config.model.dtype, rounds=1)
    step = config.batch_size * flops_per_clip / rate / jax.process_count()
    log.warning(
        "JAX has no accelerator here. At this CPU's %.0f GFLOP/s, a step takes at least %s and "
        "the run %s. For a model that learns on a CPU, use --config configs/quick.py.",
        *(rate / 1e9, timing.in_words(step), timing.in_words(step * config.steps)),
    )
