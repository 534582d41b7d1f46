"""Holds the switches by which `config.parts` leaves out parts of the method."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Parts:
    """Which parts of the method are on. Each comment says what happens without the part."""

    exchange: bool = True  # A split is rendered with its own cameras.
    nested_dropout: bool = True  # Every motion token is kept.
    explicit_cameras: bool = True  # The passes read the bootstrap's camera tokens, not re-encoded.
    intrinsics: bool = True  # The focal length keeps its initial value.
    masks: bool = True  # Every pixel counts as static, and every Gaussian may move.
    context_only: bool = True  # The Gaussian pass sees the targets too.
    deformation: bool = True  # No Gaussian moves.
    mask_gate: bool = True  # Every Gaussian may move.
    routing: bool = True  # Cameras learn from every pixel of the undeformed render.
    reprojection: bool = True  # There is no reprojection loss, and no smoothness loss.
    distillation: bool = True  # Rendered depth does not teach the depth head.
    consistency: bool = True  # Single-view depth and rendered depth do not teach each other.
