"""Records an XProf trace of some steps, with the compiled program that names its operations."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax

from sdm_jax.files import copy_tree

PROFILE, PROGRAM = "profile", "step.txt"
STEP, DATA_WAIT = "train", "data wait"  # names of the loop's own events

log = logging.getLogger(__name__)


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
