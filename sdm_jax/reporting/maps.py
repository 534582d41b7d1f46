"""Draws feature maps as pictures, lays pictures out in grids, and saves them as images or video.

Axes: M maps, N patches, C channels.
"""

import contextlib
import io
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import BinaryIO

import av
import matplotlib
import numpy as np
import scipy.sparse.linalg
from PIL import Image, ImageDraw, ImageFont

# In pixels, these are a picture's side, the gap between pictures, the height of a line of text and
# the width of the row labels.
CELL, GAP, LINE, LABEL = 168, 4, 22, 130
# A grid maps each row's label to its pictures, uint8 [H, W, 3]. None leaves a cell empty.
Rows = Mapping[str, Sequence[np.ndarray | None]]


def principal_components(*groups: np.ndarray) -> list[np.ndarray]:
    """Projects each group of maps [M, N, C] onto three principal components, giving [M, N, 3].

    One PCA is fitted to the tokens of all groups, each scaled to unit length.
    """
    maps = np.concatenate(groups)
    tokens = maps.reshape(-1, maps.shape[-1])
    tokens /= np.maximum(np.linalg.norm(tokens, axis=1, keepdims=True), 1e-12)
    tokens -= tokens.mean(axis=0)
    _, singular_values, axes = scipy.sparse.linalg.svds(tokens, 3, v0=np.ones(min(tokens.shape)))
    axes = axes[np.argsort(-singular_values)]
    axes *= np.sign(axes[np.arange(3), np.abs(axes).argmax(axis=1)])[:, None]
    scores = (tokens @ axes.T).reshape(*maps.shape[:2], 3)
    return np.split(scores, np.cumsum([len(x) for x in groups])[:-1])


def colours(grid: tuple[int, int], *groups: np.ndarray) -> list[list[np.ndarray]]:
    """Colours each group of maps [M, N, C] by `principal_components`, as M pictures.

    Each component is scaled from its 1st to its 99th percentile.
    """
    projected = principal_components(*groups)
    low, high = np.percentile(np.concatenate(projected), [1, 99], axis=(0, 1))
    scale = np.maximum(high - low, 1e-12)
    return [[_picture((x.reshape(*grid, 3) - low) / scale) for x in group] for group in projected]


def heat_map(errors: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """Draws the patches' errors [rows, columns], from 0 to 1, over a grey copy of the frame."""
    level = _picture(errors[..., None].repeat(3, axis=-1))[..., 0]
    grey = np.asarray(Image.fromarray(frame).convert("L").resize((CELL, CELL)))[..., None]
    heat_map = matplotlib.colormaps["inferno"](level, bytes=True)[..., :3]
    return (0.7 * heat_map + 0.3 * grey).astype(np.uint8)


def grid(
    title: str, columns: Sequence[str], rows: Rows, cell: tuple[int, int] = (CELL, CELL)
) -> Image.Image:
    """Lays pictures out under a title and column headings, with a label beside each row.

    Each is resized to the width and height `cell`. An even height gives a page of even size.
    """
    font, across, down = ImageFont.load_default(14), cell[0] + GAP, cell[1] + GAP
    width = max(LABEL + len(columns) * across, math.ceil(font.getlength(title)) + 2 * GAP)
    page = Image.new("RGB", (width + width % 2, 2 * LINE + len(rows) * down), "white")
    draw = ImageDraw.Draw(page)
    draw.text((GAP, GAP), title, "black", font)
    for j, column in enumerate(columns):
        draw.text((LABEL + j * across + cell[0] / 2, LINE + GAP), column, "#444", font, "ma")
    for i, (label, pictures) in enumerate(rows.items()):
        top = 2 * LINE + i * down
        draw.text((GAP, top + cell[1] / 2), label, "black", font, "lm")
        for j, picture in enumerate(pictures):
            if picture is not None:
                page.paste(Image.fromarray(picture).resize(cell), (LABEL + j * across, top))
    return page


def encoded(page: Image.Image, kind: str) -> bytes:
    """Returns a picture as a file in the format `kind`, such as "JPEG" or "PNG"."""
    buffer = io.BytesIO()
    page.save(buffer, kind, quality=85)
    return buffer.getvalue()


def _picture(patches: np.ndarray) -> np.ndarray:
    """Enlarges the patches' colours [rows, columns, 3], from 0 to 1, to uint8 [CELL, CELL, 3]."""
    pixels = np.round(255 * patches.clip(0, 1)).astype(np.uint8)
    return np.asarray(Image.fromarray(pixels).resize((CELL, CELL), Image.Resampling.BILINEAR))


@contextlib.contextmanager
def movie(target: Path | BinaryIO, fps: float) -> Iterator[Callable[[Image.Image], None]]:
    """Opens an MP4 file for writing, and yields a function that appends one picture to it.

    All pictures must have the same size, with an even width and height.
    """
    with av.open(target, "w", "mp4") as container:
        stream = container.add_stream("h264", Fraction(fps).limit_denominator(1000))

        def add(page: Image.Image) -> None:
            if not (codec := stream.codec_context).is_open:
                codec.width, codec.height = page.size
            container.mux(stream.encode(av.VideoFrame.from_image(page)))

        yield add
        container.mux(stream.encode())
