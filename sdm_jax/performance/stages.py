"""Tells the stage of the step that an operation belongs to, from its scopes."""

import re

OTHER = "other"
_SCOPES = {  # The first match wins.
    "backbone": "backbone",
    "fusion": r"dequantise|\bfusion\b",
    "matching": r"\bmatching\b",
    "primary fit": "primary_fit",
    "residual fit": "residual_fit",
    "warping": r"\bwarping\b|_displacement",
    **{
        f"{role} {part}": f"{role}_{scope}"
        for role in ("primary", "residual", "joint")
        for part, scope in [
            ("scan", r"extractor\.scan"),
            ("keys", "extractor"),
            ("predictor", "predictor"),
        ]
    },
    **{
        name.replace("_", " "): rf"\b{name}\b"
        for name in (
            *("augmentation", "flow_cues", "bootstrap", "latent_render", "gaussian_pass"),
            *("deformation", "rasteriser", "reprojection"),
        )
    },
    "head": r"\bhead\b",
    "loss": r"[/(]loss[/)]",
    "optimiser": "optimizer",
    "collectives": "psum|all_gather|reduce_scatter",
}
STAGES = (*_SCOPES, OTHER)


def stage_of(scopes: str) -> str:
    """From a name such as "jit(step)/transpose(jvp(SDM))/fusion/fc1/dot_general"."""
    return next((stage for stage, x in _SCOPES.items() if re.search(x, f"/{scopes}/")), OTHER)
