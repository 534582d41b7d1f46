"""`sdm visualize`: draws the motion that a model finds in a video, and what it predicts."""

import itertools
import logging
from pathlib import Path

import numpy as np

from sdm_jax.embedding.motion_video import has_flow, motion_video
from sdm_jax.errors import UserError
from sdm_jax.evaluation import views
from sdm_jax.files import named_errors, write_atomically
from sdm_jax.reporting import maps
from sdm_jax.sdm.loading import load
from sdm_jax.video.cuts import MarkedVideo

MAX_FRAMES = 120  # at the paper's size, about 7 GB of maps

log = logging.getLogger(__name__)


def run(
    video: Path,
    other: Path | None,
    model: str | None,
    out: Path,
    start: float,
    frames: int,
    source_fps: float | None,
) -> int:
    if not 2 <= frames <= MAX_FRAMES:
        raise UserError(f"--frames: {frames} is not allowed. Give 2 to {MAX_FRAMES}.")
    if not 0 <= start < 1e6:
        raise UserError(f"--start: {start} is not allowed. Give seconds from the first frame.")
    encoder = load(model)
    fps, size = encoder.config.features.fps, encoder.config.features.image_size
    first = round(start * fps)
    stream = MarkedVideo(video, fps, size, source_fps).pictures()
    marked = list(itertools.islice(stream, first, first + frames))
    if len(clip := np.array([x.frame for x in marked])) < 2:
        raise UserError(
            f"{video}: is too short. The figures need two frames, {1 / fps:g} s apart, from "
            f"{start:g} s on."
        )
    second = next(MarkedVideo(other, fps, size, source_fps).pictures()).frame if other else None
    figures = views.figures(encoder, clip, second, first / fps)
    files = {f"{name}.png": maps.encoded(page, "PNG") for name, page in figures.items()}
    files["stages.mp4"] = views.video(encoder, clip, first / fps)
    if has_flow(encoder):
        files["motion.mp4"] = motion_video(encoder, video, marked, first, source_fps)
    with named_errors(out, "--out"):
        for name, content in files.items():
            write_atomically(out / name, content)
    log.info("%s has %s.", out, ", ".join(files))
    if not has_flow(encoder):
        log.info("motion.mp4 needs a model with matching, warping or probes. Run `sdm probe`.")
    if not other:
        log.info("Give a second video for swapping.png.")
    return 0
