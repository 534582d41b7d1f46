"""`sdm embed` and `sdm tag`, which read many videos into a folder, and resume where they left."""

import logging
from collections.abc import Sequence
from pathlib import Path

from sdm_jax.data.sources.source import fingerprint
from sdm_jax.embedding import gallery
from sdm_jax.embedding.folder import INDEX, manifest_of
from sdm_jax.embedding.inputs import list_inputs, resume
from sdm_jax.embedding.journals import CSV, GALLERY, PICTURES, Journal
from sdm_jax.embedding.tokens import TokenFolder, index_of
from sdm_jax.files import named_errors, write_atomically
from sdm_jax.reporting import terminal
from sdm_jax.sdm.loading import load, location
from sdm_jax.tagging.shots import check_can_tag
from sdm_jax.training.workdir import writing
from sdm_jax.video.reading import check_window

log = logging.getLogger(__name__)


def embed(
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


def tag(
    videos: Sequence[Path],
    model: str | None,
    out: Path,
    source_fps: float | None = None,
    no_pictures: bool = False,
    worker: int = 0,
    workers: int = 1,
    dtype: str = "float32",
    listed: Path | None = None,
    cuts: Path | None = None,
) -> int:
    """Tags this worker's share of the videos. Bad ones are named, and give exit status 2."""
    inputs, problems = list_inputs(videos, listed, cuts)
    previews = (out / PICTURES).resolve()  # Its own folders of pictures are no videos.
    inputs = [x for x in inputs if (Path(x.source).parent, len(x.path.name)) != (previews, 2)]
    # By its path alone, so that no video changes workers when others come or go.
    share = [x for x in inputs if int(fingerprint(x.source), 16) % workers == worker]
    check_can_tag(encoder := load(model).with_dtype(dtype))
    if not encoder.config.model.matching:
        log.warning("Tags from a model without matching are rough. Prefer the built-in model.")

    with named_errors(out, "--out"):
        journal = Journal(out, encoder, manifest_of(encoder, location(model)), not no_pictures)
        gallery.check_replaceable(out)
        preview = None if no_pictures else gallery.preview
        finished, failed = resume(encoder, share, journal.unfinished, source_fps, preview=preview)
        journal.close()
        with terminal.stage("Writing the tables"):
            count, shots = gallery.gather(out)
    log.info(
        "%s has %d shots of %d videos; %d were there already. The gallery is %s",
        *(out / CSV, shots, count, finished, out / GALLERY),
    )
    return 2 if problems or failed else 0
