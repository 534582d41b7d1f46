"""The method's parts, each of which `config.parts` can switch off."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Parts:
    """Each comment says what happens without the part."""

    exchange: bool = True  # A split is rendered with its own cameras.
    nested_dropout: bool = True  # Every motion token is kept.
    explicit_cameras: bool = True  # The passes keep reading C, and not C'.
    intrinsics: bool = True  # The focal length keeps its first value.
    masks: bool = True  # Every pixel counts as static, and every Gaussian may move.
    context_only: bool = True  # The Gaussian pass sees the targets too.
    deformation: bool = True
    mask_gate: bool = True  # Every Gaussian may move.
    routing: bool = True  # Cameras learn from every pixel of the undeformed render.
    reprojection: bool = True
    distillation: bool = True
    consistency: bool = True
