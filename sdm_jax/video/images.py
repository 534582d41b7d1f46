"""Reads images and their folders, and holds the one resize that every frame goes through.

Pillow also reads animated WebP and AVIF and multi-page TIFF, since FFmpeg decodes only one of their
frames or drops their transparency.
"""

import contextlib
import functools
import io
import itertools
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import ArrayLike
from PIL import ExifTags, Image

from sdm_jax.errors import UserError
from sdm_jax.video.notices import ASSUMED_FPS, Notices, as_user_error
from sdm_jax.video.sizes import Size, height_and_width

IMAGE_SUFFIXES = (
    *(".apng", ".avif", ".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"),
)
MAX_SIDE = 8192  # This limit is in pixels. A small file can claim frames that fill the memory.

# Most frames are never picked, so the conversion to RGB waits until it is called for.
LazyImage = Callable[[], Image.Image]

_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_OVERSHOOT = 2  # Filtered float images go somewhat past their white.
_SCALE_SAMPLES = 16  # This many images of a folder decide the scale of its 32-bit pixels.
_WARNINGS_LOCK = threading.RLock()

# Three or more groups of digits, as in 2024.1.10, are a date or a time of day and not a fraction.
_DECIMAL = r"(?<!\d)(?<!\d[.,])\d+[.,]\d+(?![.,]?\d)"

_WEBP_ANIMATED, _WEBP_ALPHA = 0x02, 0x10  # These are flags in the VP8X chunk.
_UNSTATED_MILLISECONDS = 100  # Browsers show a frame that has no duration for this long.


def list_images(folder: str | os.PathLike[str]) -> list[Path]:
    """Lists the images directly in a folder, in the order of the numbers in their names.

    Hidden files are left out.
    """
    try:
        paths = [
            path
            for path in Path(folder).iterdir()
            if path.suffix.lower() in IMAGE_SUFFIXES
            and not path.name.startswith(".")
            and not path.name.endswith(".motion.png")  # `sdm embed` writes these plots.
            and not path.is_dir()
        ]
    except OSError as error:
        raise UserError(
            f"{folder}: cannot be listed ({error.strerror}). Give a folder that you can read."
        ) from error
    return in_number_order(paths)


def in_number_order(paths: Iterable[Path]) -> list[Path]:
    """Sorts names so that 2 is before 10, 0.25 before 0.5, and -1 before 0.

    Whether a point starts a fraction, and whether a hyphen is a sign, is judged from all the names.
    """
    stems = {path: path.stem.lower() for path in paths}
    number = rf"({_DECIMAL}|\d+)" if _have_fractions(stems.values()) else r"(\d+)"
    split = {path: re.split(number, stem) for path, stem in stems.items()}
    # These are the texts that come before a number in any name, each with its position.
    before: set[tuple[int, str]] = set()
    for pieces in split.values():
        before.update((i, pieces[i]) for i in range(0, len(pieces) - 1, 2))

    def key(path: Path) -> tuple[list[str | Decimal], str]:
        parts, values = split[path], list[str | Decimal]()
        for i in range(0, len(parts) - 1, 2):
            text, value = parts[i], Decimal(parts[i + 1].replace(",", "."))
            # The hyphen of `t-1` is a sign beside `t0`. That of `frame-1` beside `frame-2` is not.
            if text.endswith("-") and ((i, text) == (0, "-") or (i, text[:-1]) in before):
                text, value = text[:-1], value.copy_negate()
            values += [text, value]
        return [*values, parts[-1]], path.name

    return sorted(stems, key=key)


def _have_fractions(stems: Iterable[str]) -> bool:
    """Returns whether points in the names start decimal fractions.

    They do not if both 1.9 and 1.10 occur, since only a counter is written that way.
    """
    tails = {re.split("[.,]", x)[1] for stem in stems for x in re.findall(_DECIMAL, stem)}
    return not {"9", "10"} <= tails


def read_image(path: str | os.PathLike[str], peak: Callable[[], float] = float) -> Image.Image:
    """Reads an image as a viewer shows it: upright, in 8-bit RGB, and white where transparent.

    Args:
        path: The image file.
        peak: Gives the largest value in the images that must share this one's scale. It is called
            only for float and 32-bit pixels.
    """
    with as_user_error(path, "an image"), _open_image(path) as image:
        check_frame_size(path, *image.size)
        return _display_image(image, peak)


def lazy_images(files: Sequence[Path]) -> Iterator[LazyImage]:
    """Returns a reader for each image of a video. Float and 32-bit images share one scale."""

    @functools.cache
    def peak() -> float:
        peaks = [0.0]
        for i in set(np.linspace(0, len(files) - 1, _SCALE_SAMPLES).astype(int)):
            # An image that cannot be read is reported later, if it is picked.
            with contextlib.suppress(Exception), _open_image(files[i]) as image:
                check_frame_size(files[i], *image.size)
                peaks.append(_peak_value(image) if image.mode in ("I", "F") else 0)
        return max(peaks)

    return (functools.partial(read_image, file, peak) for file in files)


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Silences Pillow's warnings on odd tags, and on sizes that `check_frame_size` refuses."""
    # The filters belong to the whole process, so two threads must not swap them at once.
    with _WARNINGS_LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


def _open_image(
    file: str | os.PathLike[str] | IO[bytes], kinds: Sequence[str] | None = None
) -> Image.Image:
    """Opens an image and reads only its header. `kinds` are Pillow's names of formats to try."""
    Image.init()
    with _without_warnings():
        return Image.open(file, formats=[x for x in kinds if x in Image.OPEN] if kinds else None)


def _display_image(image: Image.Image, peak: Callable[[], float] = float) -> Image.Image:
    """Converts the current frame of an open image as `read_image` describes."""
    image.load()
    method = _exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these, not scale them.
        image = Image.fromarray(_to_bytes(image, peak))
    image = on_white(image) if image.has_transparency_data else image.convert("RGB")
    return image if method is None else image.transpose(method)


def on_white(image: Image.Image) -> Image.Image:
    """Composites the image over a white background, and returns it in RGB."""
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _peak_value(image: Image.Image) -> float:
    """Returns the largest finite value of a grey image."""
    return float(_grey_values(image).max())


def _exif_transpose(image: Image.Image) -> Image.Transpose | None:
    """Returns the rotation or flip that the EXIF orientation asks for, if any.

    `ImageOps.exif_transpose` is avoided, since it writes all tags again and fails on any of an
    unusual type.
    """
    try:
        with _without_warnings():
            value = image.getexif().get(ExifTags.Base.Orientation, 1)
        return _EXIF_TRANSPOSES.get(value[0] if isinstance(value, bytes) else int(value))
    except Exception:  # Viewers show an image with broken tags as it is stored.
        return None


def _grey_values(image: Image.Image) -> np.ndarray:
    """Returns a grey image's values, [H, W], with 0 for those that are negative or not finite."""
    values, tags = np.asarray(image), getattr(image, "tag_v2", None)
    if image.mode == "I" and tags and tags.get(ExifTags.Base.SampleFormat, (1,)) == (1,):
        values = values.view(np.uint32)  # Pillow reads unsigned TIFF as signed.
    return np.nan_to_num(values, posinf=0).clip(min=0)


def _to_bytes(image: Image.Image, peak: Callable[[], float]) -> np.ndarray:
    """Scales a grey image of more than 8 bits to uint8 [H, W].

    32-bit pixels state no white level, so it takes the lowest usual one that fits the values.
    """
    values = _grey_values(image)
    if image.mode.startswith("I;") or (image.mode == "I" and image.format != "TIFF"):
        return (values >> 8).astype(np.uint8)
    largest = max(float(values.max()), peak())
    if image.mode == "I":
        widths = (8, 16, 24, 8 * values.itemsize - (values.dtype.kind == "i"))
        bits = next((x for x in widths if largest < 2**x), 32)
        return (values >> (bits - 8)).astype(np.uint8)
    white = next((x for x in (1, 255, 65535) if largest <= x * _OVERSHOOT), None)
    if white is None:
        raise ValueError(f"its values reach {largest:g}, and white must be 1, 255 or 65535")
    # Pillow rounds values from 0 to 255 down.
    scaled = values if white == 255 else np.rint(values * (255 / white))
    return scaled.clip(max=255).astype(np.uint8)


def check_frame_size(path: str | os.PathLike[str], width: int, height: int) -> None:
    """Raises a UserError for a frame that is too large to be worth decoding."""
    if max(width, height) > MAX_SIDE:
        raise UserError(
            f"{path}: {width}x{height} is past the limit of {MAX_SIDE} pixels a side. "
            "Scale it down first."
        )


def resize_image(image: Image.Image, size: Size) -> Image.Image:
    """Resizes with antialiased bicubic filtering, as the backbones' own preprocessing does."""
    return image.resize(height_and_width(size)[::-1], Image.Resampling.BICUBIC)


def checked_frames(frames: ArrayLike) -> np.ndarray:
    """Returns the frames as an array, or raises a UserError unless they are uint8 [T, H, W, 3]."""
    frames = np.asarray(frames)
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3 or not frames.size:
        raise UserError(
            f"The frames are {frames.dtype} {list(frames.shape)}. Give uint8 RGB (0 to 255) "
            "of shape [T, H, W, 3], as read_video returns."
        )
    return frames


def resize(frames: np.ndarray, size: Size) -> np.ndarray:
    """Resizes uint8 frames [T, H, W, 3], without cropping."""
    if frames.shape[1:3] == height_and_width(size):
        return frames
    resized = np.empty((len(frames), *height_and_width(size), 3), np.uint8)
    for t, frame in enumerate(frames):
        resized[t] = np.asarray(resize_image(Image.fromarray(frame), size))
    return resized


def animation_kind(path: Path, kinds: tuple[str, ...] = ("WEBP", "AVIF", "TIFF")) -> str | None:
    """Returns Pillow's name for the file's format if it is an animation in `kinds`, else None."""
    try:
        with _open_animation(path, kinds)[0] as image:
            if not getattr(image, "is_animated", False):
                return None
            if image.format == "TIFF":  # A second page of another size is a thumbnail.
                size = image.size
                with _without_warnings():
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
            peak = max(map(_peak_value, _pages(path, image, notices)))
        for i, page in enumerate(_pages(path, image, notices)):
            seconds = i / (source_fps or ASSUMED_FPS) if is_paged else milliseconds / 1000
            milliseconds += page.info.get("duration") or _UNSTATED_MILLISECONDS
            # The next page overwrites this one, so it cannot wait to be converted.
            yield seconds, functools.partial(Image.Image.copy, _display_image(page, lambda: peak))
        if is_cut:
            notices.damaged(milliseconds / 1000)


def _pages(path: Path, image: Image.Image, notices: Notices) -> Iterator[Image.Image]:
    """Seeks `image` to each of its frames in order and yields it, stopping at any damage."""
    for i in itertools.count():
        try:
            with _without_warnings():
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
        return _open_image(path, kinds), False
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
    return _open_image(io.BytesIO(data), kinds), is_cut
