"""The Structured Dynamics Model in JAX.

motion = sdm_jax.load().encode("clip.mp4")
"""

import importlib
from typing import TYPE_CHECKING, Any

from sdm_jax.errors import UserError

if TYPE_CHECKING:
    from sdm_jax.backbones.loading import load_backbone
    from sdm_jax.sdm.loading import load
    from sdm_jax.video.reading import read_video

__all__ = ["UserError", "load", "load_backbone", "read_video"]

# Imported on first use, so that the model and the step run where only JAX is installed.
_HOMES = dict(load="sdm.loading", load_backbone="backbones.loading", read_video="video.reading")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
