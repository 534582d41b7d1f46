"""Settings of the whole process, which must be made before any device is used."""

import ctypes
import importlib.metadata
import importlib.util
import logging
import os
import platform

from ml_collections import ConfigDict

XLA_FLAGS = dict(  # by the config key that turns each on
    deterministic=["--xla_gpu_deterministic_ops=true"],
    fast_compile=["--xla_backend_optimization_level=0"],
)
if importlib.metadata.version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it lacks.
    XLA_FLAGS["fast_compile"].append("--xla_cpu_use_fusion_emitters=false")

log = logging.getLogger(__name__)


def set_up(config: ConfigDict) -> None:
    """Sets the XLA flags that a config asks for."""
    _warn_of_two_cudas()
    given = os.getenv("XLA_FLAGS", "")  # XLA reads them when the first device is used.
    wanted = (flag for key, flags in XLA_FLAGS.items() if config.get(key) for flag in flags)
    os.environ["XLA_FLAGS"] = " ".join([given, *(x for x in wanted if x not in given)]).strip()


def keep_freed_memory() -> None:
    """Keeps glibc from returning large buffers to the kernel, for each step to fault in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_max, arena_max = ctypes.CDLL(None).mallopt, -1, -4, -8
        mallopt(trim_threshold, -1)
        mallopt(mmap_max, 0)
        if not any(map(importlib.util.find_spec, ["jax_plugins", "libtpu"])):
            mallopt(arena_max, 1)  # Only the first arena can keep a buffer above 64 MB.


def _warn_of_two_cudas() -> None:
    """Warns if NVIDIA's libraries for CUDA 12 and 13, which share file names, are both there."""
    for library in ("cudnn", "nccl"):
        names = [f"nvidia-{library}-cu{major}" for major in (12, 13)]
        if all(any(importlib.metadata.distributions(name=name)) for name in names):
            log.warning(
                "%s and %s are both installed, and one has overwritten the other's files. "
                "Install 'sdm-jax[cuda,torch]' in a new environment, so that both use one CUDA.",
                *names,
            )
            return
