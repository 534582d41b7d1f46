"""Runs a module's step on each transition of a clip in order, with the same weights."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn


def scan_over_time(step: Callable[..., Any], unroll: int) -> Callable[..., Any]:
    """Lifts `step(module, carry, *inputs) -> (carry, output)` to inputs and outputs [B, S, ...]."""
    return nn.scan(
        step,
        variable_broadcast="params",
        split_rngs={"params": False},
        in_axes=1,
        out_axes=1,
        unroll=unroll,
    )
