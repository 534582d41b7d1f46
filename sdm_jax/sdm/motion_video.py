"""Makes a video of a clip with the camera's and the object's motion drawn on its frames."""

import io
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sdm_jax.reporting import arrows
from sdm_jax.reporting.arrows import CAMERA, OBJECT, WHITE, Colour, Flow
from sdm_jax.reporting.movie import movie
from sdm_jax.sdm.flow import has_fields, read_flow
from sdm_jax.sdm.trained import Encoder, Motion
from sdm_jax.video.bars import without_bars
from sdm_jax.video.cuts import Picture
from sdm_jax.video.reading import iter_frames

SHOWN_FPS = 12  # The video plays at the multiple of the model's rate that is nearest to this.
ARROW_SECONDS = 1.0  # An arrow shows the distance that is covered in this time.


def motion_video(
    model: Encoder,
    video: Path,
    marked: Sequence[Picture],
    first: int = 0,
    source_fps: float | None = None,
) -> bytes:
    """Returns an MP4 of part of a video, at its own aspect, with its motion drawn on it.

    Args:
        model: A model for which `has_flow` holds.
        video: The file or the folder of images. It is read again, at its own size.
        marked: Consecutive frames of it at the model's rate and size, with their cuts.
        first: The index of the first of those frames in the video.
        source_fps: The rate of a folder of images, or of a file that states none.
    """
    fps, motions = model.config.features.fps, motions_within_shots(model, marked)
    steps = max(round(SHOWN_FPS / fps), 1)
    stream = iter_frames(video, steps * fps, None, source_fps=source_fps)
    frames = itertools.islice(without_bars(stream), first * steps, None)
    buffer = io.BytesIO()
    with movie(buffer, steps * fps) as show:
        for t, motion in enumerate(motions, first):
            flow = None
            for step, frame in enumerate(itertools.islice(frames, steps)):
                picture, phase = arrows.fitted(frame), step / steps
                if motion is not None:
                    flow = flow or read_flow(model, motion, picture.width / picture.height)
                    picture = arrows.with_motion(picture, flow, phase, ARROW_SECONDS * fps)
                show(arrows.captioned(picture, _caption(model, flow, (t + phase) / fps)))
    return buffer.getvalue()


def motions_within_shots(model: Encoder, marked: Sequence[Picture]) -> list[Motion | None]:
    """Returns each transition's tokens, or None if it spans a cut. Each shot starts afresh."""
    cuts = [t for t, x in enumerate(marked) if t and x.cut is not None]
    shots = np.split(np.array([x.frame for x in marked]), cuts)
    motions: list[Motion | None] = []
    for shot in model.encode_batch(shots):
        motions += [*map(Motion, *shot), None]
    return motions[:-1]


def _caption(model: Encoder, flow: Flow | None, time: float) -> list[list[tuple[str, Colour]]]:
    """Returns lines that give the time, and name what is drawn in its own colour."""
    line = [(f"{time:.1f} s", WHITE)]
    if flow is None:
        return [[*line, ("cut", WHITE)]]
    if flow.camera is not None:
        line.append(("picture moved by the camera", CAMERA))
    if flow.shift is not None:
        line.append(("moving object", OBJECT))
    if has_fields(model):
        return [line]
    return [[("From linear probes: lengths are rough, and the object has no place", WHITE)], line]
