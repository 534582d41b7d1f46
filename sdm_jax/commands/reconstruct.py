"""`sdm reconstruct`: finds a video's cameras, motion masks, depth and Gaussians with Scr4tch."""

import contextlib
import itertools
import logging
import shutil
import signal
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from sdm_jax.config import process
from sdm_jax.errors import UserError
from sdm_jax.files import named_errors
from sdm_jax.scr4tch import trained
from sdm_jax.scr4tch.reconstruction import folder
from sdm_jax.scr4tch.task import adapt
from sdm_jax.training.workdir import writing
from sdm_jax.video.bars import inside_bars
from sdm_jax.video.cuts import MarkedVideo
from sdm_jax.video.notices import silenced
from sdm_jax.video.reading import iter_frames, slower_rate, stated_seconds

PARTIAL = ".sdm-partial"  # This folder in `out` holds a run's files until they are all there.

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
        if out.exists() and any(not x.name.startswith(PARTIAL) for x in out.iterdir()):
            raise UserError(f"{out}: is not empty. Remove it, or give another --out.")
    model_folder = trained.find(model)
    config = trained.read_config(model_folder)
    process.set_up(config)
    rate = slower_rate(video, config.features.fps, source_fps) if fps is None else fps
    marked, cuts = MarkedVideo(video, rate, None, source_fps), list[int]()
    network = trained.load(model_folder)

    def check_room(frames: float, framed: np.ndarray) -> None:
        size = frames * folder.size(network, framed[None])
        if size > (free := shutil.disk_usage(out).free):
            raise UserError(
                f"{out}: {frames:.0f} frames need {size / 1e9:.1f} GB, and its disk has "
                f"{free / 1e9:.1f} GB free. Give a lower --fps, a shorter video or another --out."
            )

    def fitting(frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Checks the room for the length in the header, and then for the frames that have come."""
        for t, frame in enumerate(frames):
            if t % 100 == 0:
                check_room(t or rate * stated_seconds(video, source_fps), network.framing(frame))
            yield frame

    def noting_cuts() -> Iterator[np.ndarray]:
        for t, (frame, cut) in enumerate(marked):
            if t and cut is not None:
                cuts.append(t)
            yield frame[picture]

    with named_errors(out, "--out"), _whole_or_nothing(out.resolve()) as partial:
        picture: Any = ...
        if network.framing.whole:
            with silenced():
                whole = fitting(iter_frames(video, rate, None, source_fps=source_fps))
                picture = inside_bars(tqdm(whole, "Finding bars", unit="frame", mininterval=1))
        frames = folder.write_images(partial, fitting(noting_cuts()), network.framing)
        if len(frames) < (needed := config.data.frames if adapt_steps else 2):
            raise UserError(
                f"{video}: is too short. It has {len(frames)} of the {needed} frames that are "
                f"needed, at {rate:g} a second. Give a longer video or a higher --fps."
            )
        check_room(len(frames), frames[0])
        if repeats := sum(np.array_equal(*pair) for pair in itertools.pairwise(frames)):
            log.warning("%s: %d frames repeat the one before. Try a lower --fps.", video, repeats)
        if adapt_steps:
            network = adapt(network, frames, adapt_steps, config.adapt)
        folder.write_scene(partial, network, frames, rate, cuts)
    shots = f" in {len(cuts) + 1} shots" if cuts else ""
    log.info("%s has the cameras and Gaussians of %d frames%s.", out, len(frames), shots)
    if (out / folder.PAGE).exists():
        log.info("Open %s to watch them.", out / folder.PAGE)
    return 0


@contextlib.contextmanager
def _whole_or_nothing(out: Path) -> Iterator[Path]:
    """Yields a scratch folder, whose entries move into `out` if the body succeeds.

    `out` itself is never replaced, since it may be a mount point or a shell's current folder.
    """
    is_new, scratch = not out.exists(), out / PARTIAL / "files"
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it is removed
    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, handler)
        with writing(out / PARTIAL, "--out"):
            stack.callback(_clear_up, out, is_new)
            for left in {scratch, *out.glob(f"{PARTIAL}-*")}:  # by a run that was killed
                shutil.rmtree(left, ignore_errors=True)
            scratch.mkdir()
            yield scratch
            for entry in sorted(scratch.iterdir()):  # transforms.json is the last.
                entry.replace(out / entry.name)


def _clear_up(out: Path, is_new: bool) -> None:
    shutil.rmtree(out / PARTIAL)
    if is_new and not any(out.iterdir()):
        out.rmdir()
