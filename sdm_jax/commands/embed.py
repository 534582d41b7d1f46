"""`sdm embed`: writes each video's motion tokens, and its motion if the model has probes."""

import logging
from collections.abc import Sequence
from pathlib import Path

from sdm_jax.embedding.folder import INDEX, manifest_of
from sdm_jax.embedding.inputs import list_inputs, resume
from sdm_jax.embedding.tokens import TokenFolder, index_of
from sdm_jax.files import write_atomically
from sdm_jax.reporting import terminal
from sdm_jax.sdm.loading import load, location
from sdm_jax.training.workdir import writing
from sdm_jax.video.reading import check_window

log = logging.getLogger(__name__)


def run(
    videos: Sequence[Path],
    model: str | None,
    out: Path,
    window: int,
    source_fps: float | None,
    no_plots: bool = False,
    dtype: str = "float32",
    listed: Path | None = None,
    cuts: Path | None = None,
) -> int:
    """Embeds every good video and names each bad one. The exit status is 2 if there was one."""
    check_window(window)
    inputs, problems = list_inputs(videos, listed, cuts)
    encoder = load(model).with_dtype(dtype)
    if not encoder.probes:
        log.info("%s has no probes, so there will be tokens only. `sdm probe` fits them.", model)
    with writing(out, "--out", ".lock"):  # Two runs at once could give one name to two videos.
        manifest = manifest_of(encoder, location(model), window)
        tokens = TokenFolder(out, encoder, manifest, plots=not no_plots)
        finished, failed = resume(encoder, inputs, tokens.unfinished, source_fps, window=window)
        if not (out / INDEX).exists():
            with terminal.stage("Writing the index"):
                write_atomically(out / INDEX, index_of(out))
    log.info("%d videos are in %s; %d were there already.", len(inputs) - failed, out, finished)
    return 2 if problems or failed else 0
