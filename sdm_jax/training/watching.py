"""Watches the loop as it runs: its speed, its skipped updates, and an XProf trace of some steps."""

import collections
import contextlib
import logging
import tempfile
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import jax

from sdm_jax.errors import UserError
from sdm_jax.files import copy_tree

WINDOW, MOST = 200, 0.9  # Of so many steps in a row, at most this fraction may be skipped.

PROFILE, PROGRAM = "profile", "step.txt"
STEP, DATA_WAIT = "train", "data wait"  # names of the loop's own events

log = logging.getLogger(__name__)


class Meter:
    """Times the steps since the last `reset`, which follows each logged row."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self.reset()

    def reset(self) -> None:
        self._start, self._steps, self._waited = time.perf_counter(), 0, 0.0

    def wait_for(self, batches: Generator[Any]) -> Any:
        """Returns the next batch, and counts the time that it took to arrive."""
        asked = time.perf_counter()
        with jax.profiler.TraceAnnotation(DATA_WAIT):
            batch = next(batches)
        self._waited += time.perf_counter() - asked
        self._steps += 1
        return batch

    def read(self) -> dict[str, float]:
        """Returns the clips per second, and the seconds per step that were spent waiting."""
        rate = self._steps * self._batch_size / (time.perf_counter() - self._start)
        return dict(clips_per_s=rate, data_wait=self._waited / self._steps)


class SkipWatch:
    """Remembers which of this process's latest steps made no update."""

    def __init__(self) -> None:
        self._skipped: collections.deque[bool] = collections.deque(maxlen=WINDOW)

    def add(self, outputs: dict[str, Any], step: int, last: bool = False) -> None:
        """Notes a step's metrics, and raises a UserError if the run has frozen.

        At the `last` step, a run of fewer than WINDOW steps is judged too.
        """
        self._skipped.append(bool(outputs.get("skipped", False)))
        skips, steps = sum(self._skipped), len(self._skipped)
        if skips > MOST * (max(steps, 10) if last else WINDOW):
            raise UserError(
                f"The run has frozen: {skips} of the {steps} updates up to step {step} were "
                "skipped, for gradients that were too large or not finite. Resume with a higher "
                "config.optimizer.skip_norm, or start again with a lower config.learning_rate."
            )


@contextlib.contextmanager
def tracing(folder: Path, program: jax.stages.Compiled) -> Iterator[None]:
    """Traces the body into `folder`. Wait for the devices before entering and before leaving."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # It slows the loop more than anything that it would show.
    with tempfile.TemporaryDirectory() as scratch:
        with jax.profiler.trace(scratch, profiler_options=options):
            yield
        (trace,) = Path(scratch).rglob("*.xplane.pb")
        trace.with_name(PROGRAM).write_text(program.as_text() or "")
        copy_tree(Path(scratch), folder)
    log.info("The trace is in %s", folder)
