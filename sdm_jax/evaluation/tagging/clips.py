"""Makes clips whose tags are known, by sliding or zooming a crop over a still picture."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import av
import numpy as np
from PIL import Image

from sdm_jax.data.sources.folder import find_videos
from sdm_jax.errors import UserError
from sdm_jax.video.reading import iter_frames

# How the crop moves for each tag: to the right, down, and inwards.
MOVES = dict(
    static=(0, 0, 0),
    pan_left=(-1, 0, 0),
    pan_right=(1, 0, 0),
    tilt_up=(0, -1, 0),
    tilt_down=(0, 1, 0),
    zoom_in=(0, 0, 1),
    zoom_out=(0, 0, -1),
)
FPS, SECONDS, WIDTH = 12, 2.5, 320
CROP = 0.55  # of the picture's sides, in the middle of a clip
SPEEDS = (0.03, 0.3)  # crops per second; each clip's is drawn between these on a log scale


def stills(folder: Path, count: int) -> Iterator[Image.Image]:
    """Yields the first frame of up to `count` videos, spread evenly over those in a folder."""
    videos = sorted(path for path, _ in find_videos(folder))
    if not videos:
        raise UserError(f"{folder}: holds no videos. Give a folder of them, to take stills from.")
    for i in np.unique(np.linspace(0, len(videos) - 1, count).round().astype(int)):
        yield Image.fromarray(next(iter_frames(videos[i], size=None, source_fps=1)))


def film(still: Image.Image, move: str, rng: np.random.Generator) -> list[np.ndarray]:
    """Returns the uint8 frames [H, W, 3] of a camera that makes one of MOVES over a picture."""
    right, down, inwards = np.array(MOVES[move]) * np.exp(rng.uniform(*np.log(SPEEDS)))
    sides = np.array(still.size)
    size = (WIDTH, 2 * round(WIDTH * still.height / still.width / 2))
    frames = []
    for time in np.arange(round(FPS * SECONDS)) / FPS - SECONDS / 2:
        centre = sides * (0.5 + CROP * time * np.array([right, down]))
        half = sides * CROP / 2 * np.exp(-inwards * time)
        box = (*(centre - half), *(centre + half))
        frames.append(np.asarray(still.resize(size, Image.Resampling.BICUBIC, box)))
    return frames


def write(path: Path, frames: Sequence[np.ndarray]) -> Path:
    """Saves frames as H.264 at the size of the first, so that they have a real video's noise."""
    height, width, _ = frames[0].shape
    with av.open(path, "w") as container:
        options = dict(preset="veryfast", threads="1")  # One thread makes the bytes repeatable.
        stream = container.add_stream("libx264", FPS, options, width=width, height=height)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return path
