"""Reads image files that hold many frames: animated WebP and AVIF, and multi-page TIFF.

Pillow reads these, since FFmpeg decodes only one of their frames or drops their transparency.
"""

import functools
import io
import itertools
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from sdm_jax.video.images import (
    LazyImage,
    check_frame_size,
    display_image,
    open_image,
    peak_value,
    without_warnings,
)
from sdm_jax.video.notices import ASSUMED_FPS, Notices

_WEBP_ANIMATED, _WEBP_ALPHA = 0x02, 0x10  # These are flags in the VP8X chunk.
_UNSTATED_MILLISECONDS = 100  # Browsers show a frame that has no duration for this long.


def animation_kind(path: Path, kinds: tuple[str, ...] = ("WEBP", "AVIF", "TIFF")) -> str | None:
    """Returns Pillow's name for the file's format if it is an animation in `kinds`, else None."""
    try:
        with _open_animation(path, kinds)[0] as image:
            if not getattr(image, "is_animated", False):
                return None
            if image.format == "TIFF":  # A second page of another size is a thumbnail.
                size = image.size
                with without_warnings():
                    image.seek(1)
                return "TIFF" if image.size == size else None
            return image.format
    except Exception:  # Whatever reads the file next names the cause.
        return None


def animation_frames(
    path: Path, source_fps: float | None, notices: Notices
) -> Iterator[tuple[float, LazyImage]]:
    """Yields an animation's frames, at least one, each with its time in seconds from the first.

    Args:
        path: The image file.
        source_fps: The frame rate of a multi-page TIFF, which states none itself.
        notices: Receives the warnings about damage and about an assumed rate.
    """
    image, is_cut = _open_animation(path, ("WEBP", "AVIF", "TIFF"))
    with image:
        is_paged, milliseconds, peak = image.format == "TIFF", 0.0, 0.0
        if is_paged and not source_fps:
            notices.rate_assumed()
        if image.mode in ("I", "F"):  # All pages must share one scale.
            peak = max(map(peak_value, _pages(path, image, notices)))
        for i, page in enumerate(_pages(path, image, notices)):
            seconds = i / (source_fps or ASSUMED_FPS) if is_paged else milliseconds / 1000
            milliseconds += page.info.get("duration") or _UNSTATED_MILLISECONDS
            # The next page overwrites this one, so it cannot wait to be converted.
            yield seconds, functools.partial(Image.Image.copy, display_image(page, lambda: peak))
        if is_cut:
            notices.damaged(milliseconds / 1000)


def _pages(path: Path, image: Image.Image, notices: Notices) -> Iterator[Image.Image]:
    """Seeks `image` to each of its frames in order and yields it, stopping at any damage."""
    for i in itertools.count():
        try:
            with without_warnings():
                image.seek(i)
            check_frame_size(path, *image.size)
            image.load()
        except EOFError:
            return
        except Exception:
            if not i:
                raise
            notices.damaged_picture(i)
            return
        yield image


def _open_animation(path: Path, kinds: tuple[str, ...]) -> tuple[Image.Image, bool]:
    """Returns the image, and whether it is a cut WebP whose last frame had to be dropped."""
    with path.open("rb") as file:
        head = file.read(21)
    if head[8:16] != b"WEBPVP8X" or not head[-1] & _WEBP_ANIMATED:
        return open_image(path, kinds), False
    data, end = bytearray(path.read_bytes()), 12
    # Without this flag, Pillow shows black where no frame covers the transparent canvas.
    data[20] |= _WEBP_ALPHA
    is_cut = int.from_bytes(head[4:8], "little") + 8 > len(data)
    if is_cut:
        while True:  # libwebp refuses a file that is shorter than its header says.
            length = int.from_bytes(data[end + 4 : end + 8], "little")
            if (after := end + 8 + length + length % 2) > len(data):
                break
            end = after
        data[4:8] = (end - 8).to_bytes(4, "little")
        data[end:] = b""
    return open_image(io.BytesIO(data), kinds), is_cut
