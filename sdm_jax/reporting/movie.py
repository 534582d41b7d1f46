"""Pictures as an MP4."""

import contextlib
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import BinaryIO

import av
from PIL import Image


@contextlib.contextmanager
def movie(target: Path | BinaryIO, fps: float) -> Iterator[Callable[[Image.Image], None]]:
    """Gives a function that adds a picture. All have one size, with even sides."""
    with av.open(target, "w", "mp4") as container:
        stream = container.add_stream("h264", Fraction(fps).limit_denominator(1000))

        def add(page: Image.Image) -> None:
            if not stream.codec_context.is_open:
                stream.width, stream.height = page.size
            container.mux(stream.encode(av.VideoFrame.from_image(page)))

        yield add
        container.mux(stream.encode())
