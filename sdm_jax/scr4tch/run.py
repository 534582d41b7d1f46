"""Sets up a run of Scr4tch: its sources, and the step at which stage 2 begins.

The sources give frames alone, cropped to their central square so that pixels stay square.
"""

import functools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from sdm_jax.data.mix import Stream
from sdm_jax.data.sources import leakage, masked, registry
from sdm_jax.data.sources.folder import Folder, find_videos
from sdm_jax.data.sources.masked import MaskedVideo
from sdm_jax.data.sources.source import Source, Video, fingerprint
from sdm_jax.data.store import Store
from sdm_jax.errors import UserError
from sdm_jax.scr4tch import posed
from sdm_jax.scr4tch.framing import square
from sdm_jax.scr4tch.parts import Schedule
from sdm_jax.scr4tch.synthetic import RenderedSource
from sdm_jax.scr4tch.task import Scr4tchTask
from sdm_jax.training.run import Record, Run, Start
from sdm_jax.training.workdir import ANOTHER, saved_step
from sdm_jax.video.cuts import MarkedVideo
from sdm_jax.video.reading import iter_frames
from sdm_jax.video.sizes import Size

log = logging.getLogger(__name__)


class Scr4tchRun(Run):
    """One run holds both stages. Its scenes are streamed, or stored as frames."""

    # A change to any of these makes another run.
    FIXED = (*Run.FIXED, "parts", "loss", "augment", "optimizer.name", "data.skip_cuts")

    def sources(self) -> list[Source]:
        """Opens the sources of `config.data.mix`. Copies of the test videos are left out."""
        return registry.training_sources(self.config, SOURCES)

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
        return Start(Scr4tchTask(config, streams, mesh, Schedule.of(config, border)), {})

    def _border(self) -> int:
        """Returns the last step of stage 1. Raising `steps` never leads back to that stage."""
        saved = saved_step(self.workdir) if self.workdir else 0
        if self.earlier and saved > self.earlier["border"]:
            return self.earlier["border"]
        return max(round(self.config.stages.first * self.config.steps), saved)


RUN = Scr4tchRun


class SquareVideos(Folder):
    """A folder of the user's videos, whose frames are cropped to their central square."""

    def _video(self, path: Path, files: list[Path]) -> Video:
        video = super()._video(path, files)

        def frames(fps: float, size: Size) -> Iterator[np.ndarray]:
            whole = iter_frames(path, fps, None, source_fps=self.source_fps)
            return (square(frame, size) for frame in whole)

        def marked(fps: float, size: Size) -> Iterator[tuple[np.ndarray, float | None]]:
            whole = MarkedVideo(path, fps, None, self.source_fps)
            return ((square(frame, size), cut) for frame, cut in whole)

        key = fingerprint(video.fingerprint, "square")
        return Video(video.name, key, frames, marked=marked, looks=video.looks)


SOURCES: dict[str, registry.Factory] = dict(
    synthetic=functools.partial(RenderedSource, "synthetic"),
    world=functools.partial(RenderedSource, "world"),
    videos=lambda config: registry.own_videos(config, evaluation_videos(config), SquareVideos),
)


def evaluation_videos(config: ConfigDict) -> Iterator[list[Path]]:
    """Yields the files of each video that `sdm probe` tests on. Of DAVIS, those are in `val`."""
    for key in filter(config.evaluation.get, ("davis", "posed", "footage")):
        if not (root := Path(config.evaluation[key]).expanduser()).is_dir():
            log.warning("config.evaluation.%s: %s is absent, so copies go unnoticed.", key, root)
        elif key == "davis":
            yield from leakage.named_videos(root, {x.name for x in read_davis(config) if x.test})
        else:
            for sequence in posed.find(root) if key == "posed" else [root]:
                yield from (files for _, files in find_videos(sequence))


def read_davis(config: ConfigDict) -> list[MaskedVideo]:
    """Returns the videos of `config.evaluation.davis`, or none if that is not set."""
    try:
        return masked.read_davis(config.evaluation.davis) if config.evaluation.davis else []
    except UserError as error:
        raise UserError(str(error).replace("config.data.", "config.evaluation.", 1)) from error
