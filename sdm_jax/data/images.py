"""Folders of images, and the one resize that every frame goes through."""

import os
import re
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageOps

from sdm_jax.errors import UserError

IMAGE_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")
MAX_SIDE = 8192  # Pixels. A small file can claim frames that fill the memory.


def list_images(folder: str | os.PathLike[str]) -> list[Path]:
    """The folder's own images, hidden ones aside, with `2.jpg` before `10.jpg`."""
    try:
        paths = [
            path
            for path in Path(folder).iterdir()
            if path.suffix.lower() in IMAGE_SUFFIXES
            and not path.name.startswith(".")
            and not path.name.endswith(".motion.png")  # a plot from `sdm embed`
            and not path.is_dir()
        ]
    except OSError as error:
        raise UserError(
            f"{folder}: cannot be listed ({error.strerror}). Give a folder that you can read."
        ) from error
    return sorted(paths, key=natural_order)


def natural_order(path: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", path.stem.lower())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], path.name


def read_image(path: str | os.PathLike[str]) -> Image.Image:
    """The image as a viewer shows it: upright, in 8-bit RGB, and white where it is transparent."""
    try:
        with Image.open(path) as image:
            check_sides(path, *image.size)
            return _to_rgb(ImageOps.exif_transpose(image))
    except UserError:
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(
            f"{path}: cannot be read as an image ({error}). Replace or remove it."
        ) from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255, not scale it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def check_sides(path: str | os.PathLike[str], width: int, height: int) -> None:
    """Refuses a frame too large to be worth decoding."""
    if max(width, height) > MAX_SIDE:
        raise UserError(
            f"{path}: {width}x{height} is past the limit of {MAX_SIDE} pixels a side. "
            "Scale it down first."
        )


def resize_image(image: Image.Image, width: int, height: int) -> Image.Image:
    """Antialiased bicubic, as the backbones' own preprocessing is."""
    return image.resize((width, height), Image.Resampling.BICUBIC)


def checked_frames(frames: ArrayLike) -> np.ndarray:
    frames = np.asarray(frames)
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3 or not frames.size:
        raise UserError(
            f"The frames are {frames.dtype} {list(frames.shape)}. Give uint8 RGB (0 to 255) "
            "of shape [T, H, W, 3], as read_video returns."
        )
    return frames


def resize(frames: np.ndarray, size: int) -> np.ndarray:
    """Whole frames, uncropped: uint8 [T, H, W, 3] -> [T, size, size, 3]."""
    if frames.shape[1:3] == (size, size):
        return frames
    resized = np.empty((len(frames), size, size, 3), np.uint8)
    for t, frame in enumerate(frames):
        resized[t] = np.asarray(resize_image(Image.fromarray(frame), size, size))
    return resized
