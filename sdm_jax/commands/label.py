"""`sdm label`: applies a probe that was fitted to a user's labels, and writes a CSV."""

import logging
from collections.abc import Sequence
from pathlib import Path

from sdm_jax.embedding.inputs import list_inputs
from sdm_jax.errors import UserError
from sdm_jax.evaluation.labels import descriptors
from sdm_jax.evaluation.labels.descriptors import by_tokens
from sdm_jax.evaluation.labels.probe import Probe, check_replaceable, write_predictions
from sdm_jax.files import named_errors
from sdm_jax.reporting.terminal import stage
from sdm_jax.sdm.loading import load

log = logging.getLogger(__name__)


def run(
    videos: Sequence[Path], probe: Path, model: str | None, out: Path, source_fps: float | None
) -> int:
    """Labels every good video and names each bad one. The exit status is 2 if there was one.

    Args:
        videos: Video files, and folders that hold them.
        probe: The folder that `sdm probe --labels` wrote.
        model: The model that the probe was fitted with, if it has moved since.
        out: The CSV file to write.
        source_fps: The rate of image folders, and of files that state none.
    """
    fitted = Probe.restore(probe)
    inputs, problems = list_inputs(videos)
    with named_errors(out, "--out"):
        check_replaceable(out)
    with stage("Loading the model"):
        encoder = load(model or fitted.model)
    fitted.check(encoder, probe)
    with named_errors(out, "--out"):
        out.parent.mkdir(parents=True, exist_ok=True)
        unfinished = out.with_name(f".{out.name}.sqlite")  # An interrupted run resumes from it.
        paths = [video.path for video in inputs]
        described = descriptors.described(unfinished, by_tokens, encoder, paths, source_fps)
        rows = [[video, *fitted.cells(found)] for video, found in described]
        if rows:
            write_predictions(out, ["video", *fitted.columns], rows)
        unfinished.unlink(missing_ok=True)
    if not rows:
        raise UserError(f"No video could be read, so {out} was not written.")
    log.info("The labels of %d videos are in %s.", len(rows), out)
    return 2 if problems or len(rows) < len(inputs) else 0
