"""Sets up a run of Scr4tch: its sources, and the step at which stage 2 begins."""

import logging
from collections.abc import Sequence

from jax.sharding import Mesh

from sdm_jax.data.mix import Stream
from sdm_jax.data.sources.source import Source
from sdm_jax.data.store import Store
from sdm_jax.errors import UserError
from sdm_jax.scr4tch.schedule import Schedule
from sdm_jax.scr4tch.sources import training_sources
from sdm_jax.scr4tch.task import Scr4tchTask
from sdm_jax.training.run import Record, Run, Start
from sdm_jax.training.workdir import ANOTHER, saved_step

# A change to any of these makes another run.
FIXED = (
    "seed",
    "batch_size",
    "model",
    "parts",
    "loss",
    "augment",
    "optimizer.name",
    "features",
    "data.frames",
    "data.skip_cuts",
)

log = logging.getLogger(__name__)


class Scr4tchRun(Run):
    """One run holds both stages. Its scenes are streamed, or stored as frames."""

    FIXED = FIXED

    def sources(self) -> list[Source]:
        return training_sources(self.config)

    def facts(self, store: Store | None) -> Record:
        earlier = self.earlier
        before = earlier and earlier["config"]["optimizer"]["skip_norm"]
        if earlier and bool(before) != bool(self.config.optimizer.skip_norm):
            raise UserError(  # The optimiser's state has another shape without skipping.
                f"{self.workdir}: holds a run with config.optimizer.skip_norm={before}, and a run "
                f"cannot turn skipping on or off. Change it back to resume, or {ANOTHER}."
            )
        return dict(border=self._border())

    def start(self, store: Store | None, streams: Sequence[Stream], mesh: Mesh) -> Start:
        config, border = self.config, self._border()
        log.info("Stage 2 follows step %d.", border)
        schedule = Schedule(config.steps, border, config.stages.unrendered, config.stages.spacing)
        return Start(Scr4tchTask(config, streams, mesh, schedule), {})

    def _border(self) -> int:
        """Returns the last step of stage 1. Raising `steps` never leads back to that stage."""
        saved = saved_step(self.workdir) if self.workdir else 0
        if self.earlier and saved > self.earlier["border"]:
            return self.earlier["border"]
        return max(round(self.config.stages.first * self.config.steps), saved)


RUN = Scr4tchRun
