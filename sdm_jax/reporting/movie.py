"""Writes pictures as the frames of an MP4 video."""

import contextlib
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import BinaryIO

import av
from PIL import Image


@contextlib.contextmanager
def movie(target: Path | BinaryIO, fps: float) -> Iterator[Callable[[Image.Image], None]]:
    """Opens an MP4 file for writing, and yields a function that appends one picture to it.

    All pictures must have the same size, with an even width and height.
    """
    with av.open(target, "w", "mp4") as container:
        stream = container.add_stream("h264", Fraction(fps).limit_denominator(1000))

        def add(page: Image.Image) -> None:
            if not stream.codec_context.is_open:
                stream.width, stream.height = page.size
            container.mux(stream.encode(av.VideoFrame.from_image(page)))

        yield add
        container.mux(stream.encode())
