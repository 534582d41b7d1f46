"""What changes as a run goes on: the stage, and the spacing of a clip's frames."""

import dataclasses
import enum


class Phase(enum.IntEnum):
    """Each is compiled by itself."""

    LATENT = 0  # stage 1
    WARPED = 1  # the start of stage 2, where depth and cameras learn from reprojection alone
    RENDERED = 2  # the whole of stage 2's loss


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Steps count from 0."""

    steps: int
    border: int  # the first step of stage 2
    unrendered: float  # the share of stage 2 that is WARPED
    spacing: tuple[int, int]  # the widest, in stored frames, at a stage's start and at its end

    def phase(self, step: int) -> Phase:
        if step < self.border:
            return Phase.LATENT
        return Phase.WARPED if self.progress(step) < self.unrendered else Phase.RENDERED

    def progress(self, step: int) -> float:
        """The share of its stage that is done."""
        start, end = (0, self.border) if step < self.border else (self.border, self.steps)
        return (step - start) / max(end - start, 1)

    def widest_spacing(self, step: int) -> float:
        first, last = self.spacing
        return first + (last - first) * self.progress(step)
