"""Says which parts of the method are on: the config's switches, and the phase of each step."""

import bisect
import dataclasses
import enum
from typing import Any, Self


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


class Phase(enum.IntEnum):
    """A part of training with its own loss terms. Each phase's step is compiled separately."""

    LATENT = 0  # Stage 1 trains only the latent render.
    WARPED = 1  # At the start of stage 2, depth and cameras may learn from reprojection alone.
    RENDERED = 2  # The rest of stage 2 draws Gaussians, and has every term of the loss.


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Gives the phase and the frame spacing of each step. Steps count from 0.

    Attributes:
        steps: The number of steps in both stages together.
        border: The first step of stage 2.
        unrendered: The fraction of stage 2 that is in the phase WARPED.
        spacing: The widest gap between a clip's frames at a stage's start and at its end, in stored
            frames.
    """

    steps: int
    border: int
    unrendered: float
    spacing: tuple[int, int]

    @classmethod
    def of(cls, config: Any, border: int) -> Self:
        return cls(config.steps, border, config.stages.unrendered, config.stages.spacing)

    def phase(self, step: int) -> Phase:
        if step < self.border:
            return Phase.LATENT
        return Phase.WARPED if self.progress(step) < self.unrendered else Phase.RENDERED

    @property
    def phase_starts(self) -> tuple[int, ...]:
        """The first step of each phase. An empty phase has that of the next."""
        return tuple(bisect.bisect_left(range(self.steps), x, key=self.phase) for x in Phase)

    @property
    def optimizer_settings(self) -> dict[str, Any]:
        """The fields that `Optimizer` needs for a loss that changes from phase to phase."""
        return dict(phase_starts=self.phase_starts, decay_idle=False)

    def progress(self, step: int) -> float:
        """Returns the fraction of the step's stage that is done."""
        start, end = (0, self.border) if step < self.border else (self.border, self.steps)
        return (step - start) / max(end - start, 1)

    def widest_spacing(self, step: int) -> float:
        """Returns the widest gap between a clip's frames, which changes linearly over a stage."""
        first, last = self.spacing
        return first + (last - first) * self.progress(step)
