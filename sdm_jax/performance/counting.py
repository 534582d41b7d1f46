"""Counts one device's FLOPs and collectives in a traced step, by the stages that its scopes name.

XLA's own cost analysis counts a loop's body once. This counts every iteration.
"""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import Mesh

from sdm_jax.data.batch import count_bytes
from sdm_jax.training.workload import Workload

# In each collective, every one of the n devices in a ring sends this multiple of its input.
_SENT = {
    "psum": lambda n: 2 * (n - 1) / n,
    "reduce_scatter": lambda n: (n - 1) / n,
    "all_gather": lambda n: n - 1,
    "all_to_all": lambda n: (n - 1) / n,
    "ppermute": lambda n: 1,
}

OTHER = "other"
# Each stage has a regular expression for its scopes. The first match wins.
_SCOPES = {
    "rendering": r"\brendering\b",
    "backbone": "backbone",
    "fusion": r"dequantise|\bfusion\b",
    "matching": r"\bmatching\b",
    "primary fit": "primary_fit",
    "residual fit": "residual_fit",
    "warping": r"\bwarping\b|_displacement",
    "primary scan": r"primary_extractor\.scan",
    "primary keys": "primary_extractor",
    "primary predictor": "primary_predictor",
    "residual scan": r"residual_extractor\.scan",
    "residual keys": "residual_extractor",
    "residual predictor": "residual_predictor",
    "joint scan": r"joint_extractor\.scan",
    "joint keys": "joint_extractor",
    "joint predictor": "joint_predictor",
    "augmentation": r"\baugmentation\b",
    "flow cues": r"\bflow_cues\b",
    "bootstrap": r"\bbootstrap\b",
    "latent render": r"\blatent_render\b",
    "gaussian pass": r"\bgaussian_pass\b",
    "deformation": r"\bdeformation\b",
    "rasteriser": r"\brasteriser\b",
    "reprojection": r"\breprojection\b",
    "head": r"\bhead\b",
    "loss": r"[/(]loss[/)]",
    "optimiser": "optimizer",
    "collectives": "psum|all_gather|reduce_scatter",
}
STAGES = (*_SCOPES, OTHER)


class Operation(NamedTuple):
    """An equation of a jaxpr, with its named scopes and the number of times that it runs."""

    equation: core.JaxprEqn
    scopes: str
    repeats: int


def flops_per_clip(workload: Workload) -> dict[str, float]:
    """Counts the matmuls of one clip's loss and its gradient by stage, none of them twice."""
    jaxpr = workload.plain.traced.jaxpr.jaxpr
    counts = flops_by_stage(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])  # Unused ones go.
    clips = workload.config.batch_size / workload.mesh.size
    return {stage: count / clips for stage, count in counts.items()}


def flops_by_stage(jaxpr: core.Jaxpr) -> dict[str, int]:
    """Counts the FLOPs of each stage's matmuls, at two for each multiply-add."""
    flops: collections.Counter[str] = collections.Counter()
    for equation, scopes, repeats in _operations(jaxpr):
        if equation.primitive.name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            left, result = equation.invars[0].aval, equation.outvars[0].aval
            depth = math.prod(left.shape[axis] for axis in summed)  # type: ignore[attr-defined]
            flops[stage_of(scopes)] += 2 * repeats * depth * result.size  # type: ignore[attr-defined]
    return dict(flops)


def bytes_sent(jaxpr: core.Jaxpr, mesh: Mesh) -> int:
    """Counts the bytes that one device sends in collectives, if the devices form rings."""
    total = 0.0
    for equation, _, repeats in _operations(jaxpr):
        if sent := _SENT.get(equation.primitive.name):
            axes = equation.params.get("axes") or equation.params["axis_name"]
            ring = math.prod(mesh.shape[x] for x in ([axes] if isinstance(axes, str) else axes))
            total += repeats * sent(ring) * count_bytes([x.aval for x in equation.invars])
    return round(total)


def _operations(jaxpr: core.Jaxpr, outer: str = "", repeats: int = 1) -> Iterator[Operation]:
    """Yields every equation, including those inside scans, conditionals and calls."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("while", "conv_general_dilated"):
            raise NotImplementedError(f"Cannot count {equation.primitive.name}")
        scopes = f"{outer}/{equation.source_info.name_stack}"
        yield Operation(equation, scopes, repeats)
        length = equation.params["length"] if equation.primitive.name == "scan" else 1
        inners = list(core.jaxprs_in_params(equation.params))
        if equation.primitive.name == "cond":
            inners = inners[:1]  # Only one branch runs.
        for inner in inners:
            yield from _operations(inner, scopes, repeats * length)


def stage_of(scopes: str) -> str:
    """Returns the stage of a name such as "jit(step)/transpose(jvp(SDM))/fusion/fc1/add"."""
    for stage, pattern in _SCOPES.items():
        if re.search(pattern, f"/{scopes}/"):
            return stage
    return OTHER
