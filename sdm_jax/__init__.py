"""The Structured Dynamics Model in JAX.

motion = sdm_jax.load().encode("clip.mp4")
"""

import importlib.metadata
import os
from typing import TYPE_CHECKING, Any

from sdm_jax.errors import UserError

if TYPE_CHECKING:
    from sdm_jax.backbones.loading import load_backbone
    from sdm_jax.sdm.loading import load
    from sdm_jax.video.reading import read_video

__all__ = ["UserError", "load", "load_backbone", "read_video"]

# Imported on first use, so that the model and the step run where only JAX is installed.
_HOMES = dict(load="sdm.loading", load_backbone="backbones.loading", read_video="video.reading")

# On a CPU, jaxlib 0.10 gives sums to YNNPACK, which gets some of them wrong. This leaves it only
# the matmuls. XLA reads its flags once, when the first device is used.
_FUSIONS, _given = "--xla_cpu_experimental_ynn_fusion_type", os.getenv("XLA_FLAGS", "")
if importlib.metadata.version("jaxlib").startswith("0.10.") and _FUSIONS not in _given:
    os.environ["XLA_FLAGS"] = f"{_given} {_FUSIONS}=individual_dot".strip()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
