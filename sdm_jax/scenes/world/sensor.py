"""Imitates what a real camera does to a clean image: exposure, blur, noise and compression.

`degrade` uses Pillow. `degrade_on_device` does the same in JAX, so that streamed frames never leave
their device. Blurs and JPEG's transform are linear along each axis, so there each is two matmuls.

Axes: T frames, H and W pixels, which are equally many.
"""

import functools
import io
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
from PIL import Image, ImageFilter
from scipy import ndimage

from sdm_jax.layers.grid import LUMA
from sdm_jax.scenes.world.layout import log_uniform

REACH = 48  # A blur spreads a pixel by at most this many, to either side.
BLOCK = 8  # the side of JPEG's blocks

# JPEG's luma, and its blue and red differences from that.
_TO_YCC = np.array([LUMA, *((np.eye(3)[i] - LUMA) / (2 - 2 * LUMA[i]) for i in (2, 0))])


class Sensor(NamedTuple):
    """The settings of one camera."""

    gains: np.ndarray  # [T], each frame's exposure
    defocus: float  # a standard deviation, in pixels
    noise: float  # a standard deviation, in grey levels
    shutter: float  # It is open for this fraction of the time between frames.
    quality: int  # JPEG's
    grey: bool


def draw_sensor(rng: np.random.Generator, frames: int) -> Sensor:
    gains = np.exp(rng.normal(0, 0.2) + rng.normal(0, rng.choice([0.005, 0.06]), frames))
    defocus, noise = log_uniform(rng, 0.3, 1.0), log_uniform(rng, 0.4, 5)
    shutter = rng.choice([0, 0.08, 0.25], p=[0.5, 0.3, 0.2])
    return Sensor(gains, defocus, noise, shutter, int(rng.uniform(45, 98)), rng.uniform() < 0.12)


def box_width(smear: Any) -> Any:
    """Returns the width of the blur for a smear in pixels. It is odd, so no image shifts."""
    return 2 * (np.abs(smear) // 2).astype(int) + 1


def degrade(rng: np.random.Generator, frames: np.ndarray, slips: np.ndarray) -> np.ndarray:
    """Applies one randomly sampled camera's flaws to a clip.

    Args:
        rng: The source of the camera's settings and of its noise.
        frames: The clean frames, uint8 [T, H, W, 3].
        slips: How many pixels right and down the image moves from one frame to the next, [T, 2].

    Returns:
        The degraded frames, uint8 [T, H, W, 3].
    """
    gains, defocus, noise, shutter, quality, grey = draw_sensor(rng, len(frames))
    result = []
    for frame, gain, slip in zip(frames, gains, slips, strict=True):
        image = Image.fromarray(frame).filter(ImageFilter.GaussianBlur(defocus))
        pixels = np.asarray(image, np.float32)
        for axis, width in zip((1, 0), box_width(shutter * slip), strict=True):
            pixels = ndimage.uniform_filter1d(pixels, width, axis) if width > 1 else pixels
        pixels *= np.float32(gain)
        pixels += np.float32(noise) * rng.standard_normal((*frame.shape[:2], 1), np.float32)
        image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        image.convert("L" if grey else "RGB").save(file := io.BytesIO(), "JPEG", quality=quality)
        result.append(np.asarray(Image.open(file).convert("RGB")))
    return np.stack(result)


class Flaws(NamedTuple):
    """What the sensor does to one frame. A clip's has a first axis of T."""

    blurs: Any  # [2, 2 REACH + 1], the kernels along x and along y
    gain: Any
    noise: Any  # its standard deviation
    key: Any  # uint32 [2], which seeds the noise
    steps: Any  # [2, BLOCK, BLOCK], JPEG's quantisation of luma and of colour
    colour: Any  # 1, or 0 for greyscale


def flaws_of(sensor: Sensor, slips: np.ndarray, rng: np.random.Generator) -> Flaws:
    """Returns the flaws of each frame, whose image moves by `slips` [T, 2] pixels a frame."""
    # Pillow's Gaussian is three passes of this kernel, each with a third of the variance.
    once = np.array([0, 1, 0]) + sensor.defocus**2 / 6 * np.array([1, -2, 1])
    defocus = functools.reduce(np.convolve, [once] * 3)
    reaches = np.minimum(box_width(sensor.shutter * slips) // 2, REACH - 3)
    boxes = np.abs(np.arange(3 - REACH, REACH - 2)) <= reaches[..., None]
    blurs = np.apply_along_axis(np.convolve, -1, boxes, defocus)
    noise, steps, colour = (
        np.repeat(np.array([x], np.float32), len(slips), axis=0)
        for x in (sensor.noise, _jpeg_steps(sensor.quality), not sensor.grey)
    )
    keys = rng.integers(2**32, size=(len(slips), 2), dtype=np.uint32)
    return Flaws(np.float32(blurs), np.float32(sensor.gains), noise, keys, steps, colour)


def degrade_on_device(flaws: Flaws, frame: jax.Array) -> jax.Array:
    """Applies one frame's flaws to uint8 [H, W, 3]."""
    offsets = np.subtract.outer(*[np.arange(len(frame))] * 2)
    blurs = flaws.blurs[:, offsets.clip(-REACH, REACH) + REACH] * (np.abs(offsets) <= REACH)
    along_x, along_y = blurs / blurs.sum(axis=-1, keepdims=True)
    planes = along_y @ jnp.moveaxis(frame, -1, 0).astype(jnp.float32) @ along_x.T
    key = jax.random.wrap_key_data(flaws.key, impl="threefry2x32")
    planes = planes * flaws.gain + flaws.noise * jax.random.normal(key, frame.shape[:2])

    luma, *colour = _mixed(_TO_YCC, jnp.floor(planes.clip(0, 255)))
    luma = 128 + _compressed(luma - 128, flaws.steps[0], shrink=1)
    blue, red = _compressed(flaws.colour * jnp.stack(colour), flaws.steps[1], shrink=2)
    planes = jnp.stack(_mixed(np.linalg.inv(_TO_YCC), [luma, blue, red]), axis=-1)
    return jnp.round(planes.clip(0, 255)).astype(jnp.uint8)


def _mixed(matrix: np.ndarray, planes: Any) -> list[Any]:
    return [sum(float(x) * plane for x, plane in zip(row, planes, strict=True)) for row in matrix]


def _compressed(planes: jax.Array, steps: jax.Array, shrink: int) -> jax.Array:
    """Shrinks planes [..., H, W], rounds their blocks' cosine transforms, and undoes the rest."""
    size = planes.shape[-1]
    blocks = -(-size // (BLOCK * shrink))
    padded = np.eye(size)[np.arange(blocks * BLOCK * shrink).clip(max=size - 1)]
    shrunk = padded.reshape(-1, shrink, size).mean(axis=1)
    centres = ((np.arange(size) + 0.5) / shrink - 0.5).clip(0, len(shrunk) - 1)
    grown = np.maximum(1 - np.abs(centres[:, None] - np.arange(len(shrunk))), 0)
    cosines = np.kron(np.eye(blocks), scipy.fft.dct(np.eye(BLOCK), norm="ortho", axis=0))
    there, back = np.float32(cosines @ shrunk), np.float32(grown @ cosines.T)
    steps = jnp.tile(steps, (blocks, blocks))
    return back @ (steps * jnp.round(there @ planes @ there.T / steps)) @ back.T


@functools.cache
def _jpeg_steps(quality: int) -> np.ndarray:
    """Returns the tables [2, BLOCK, BLOCK] that Pillow writes at a quality."""
    Image.new("RGB", (1, 1)).save(file := io.BytesIO(), "JPEG", quality=quality)
    saved: Any = Image.open(file)
    return np.reshape([saved.quantization[i] for i in (0, 1)], (2, BLOCK, BLOCK))
