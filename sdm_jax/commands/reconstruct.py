"""`sdm reconstruct`: finds a video's cameras, motion masks, depth and Gaussians with Scr4tch."""

import contextlib
import itertools
import logging
import shutil
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sdm_jax.config import process
from sdm_jax.data.cuts import MarkedVideo
from sdm_jax.data.notices import silenced
from sdm_jax.data.video import iter_frames, slower_rate
from sdm_jax.errors import UserError
from sdm_jax.files import named_errors
from sdm_jax.scr4tch import trained
from sdm_jax.scr4tch.adaptation import adapt
from sdm_jax.scr4tch.framing import inside_bars
from sdm_jax.scr4tch.reconstruction import folder

log = logging.getLogger(__name__)


def run(
    video: Path,
    model: str | None,
    out: Path,
    fps: float | None,
    adapt_steps: int,
    source_fps: float | None,
) -> int:
    """Writes the reconstruction into `out`, which appears whole or not at all."""
    if adapt_steps < 0:
        raise UserError(f"--adapt-steps: {adapt_steps} is not allowed. Give 0 or more.")
    with named_errors(out, "--out"):
        if out.exists() and any(out.iterdir()):
            raise UserError(f"{out}: is not empty. Remove it, or give another --out.")
    model_folder = trained.find(model)
    config = trained.read_config(model_folder)
    process.set_up(config)
    rate = slower_rate(video, config.features.fps, source_fps) if fps is None else fps
    marked, cuts = MarkedVideo(video, rate, None, source_fps), list[int]()
    network = trained.load(model_folder)
    with silenced():
        whole = network.framing.whole
        picture = (
            inside_bars(iter_frames(video, rate, None, source_fps=source_fps)) if whole else ...
        )

    def noting_cuts() -> Iterator[np.ndarray]:
        for t, (frame, cut) in enumerate(marked):
            if t and cut is not None:
                cuts.append(t)
            yield frame[picture]

    with named_errors(out, "--out"), _whole_or_nothing(out.resolve()) as partial:
        frames = folder.write_images(partial, noting_cuts(), *network.framing)
        if len(frames) < (needed := config.data.frames if adapt_steps else 2):
            raise UserError(
                f"{video}: is too short. It has {len(frames)} of the {needed} frames that are "
                f"needed, at {rate:g} a second. Give a longer video or a higher --fps."
            )
        if (size := folder.size(network, frames)) > (free := shutil.disk_usage(partial).free):
            raise UserError(
                f"{out}: {len(frames)} frames need {size / 1e9:.1f} GB, and its disk has "
                f"{free / 1e9:.1f} GB free. Give a lower --fps, a shorter video or another --out."
            )
        if repeats := sum(np.array_equal(*pair) for pair in itertools.pairwise(frames)):
            log.warning("%s: %d frames repeat the one before. Try a lower --fps.", video, repeats)
        if adapt_steps:
            network = adapt(network, frames, adapt_steps, config.adapt)
        folder.write_scene(partial, network, frames, rate, cuts)
    shots = f" in {len(cuts) + 1} shots" if cuts else ""
    log.info("%s has the cameras and Gaussians of %d frames%s.", out, len(frames), shots)
    log.info("Open %s to watch them.", out / folder.PAGE)
    return 0


@contextlib.contextmanager
def _whole_or_nothing(out: Path) -> Iterator[Path]:
    """Yields a scratch folder, whose entries move into `out` if the body succeeds.

    `out` itself is never replaced, since it may be a mount point or a shell's current folder.
    """
    home = out if out.exists() else out.parent
    home.mkdir(parents=True, exist_ok=True)
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it is removed
    try:
        with tempfile.TemporaryDirectory(prefix=".sdm-partial-", dir=home) as scratch:
            yield Path(scratch)
            out.mkdir(exist_ok=True)
            for entry in sorted(Path(scratch).iterdir()):  # transforms.json is the last.
                entry.replace(out / entry.name)
    finally:
        signal.signal(signal.SIGTERM, handler)
