"""Converts a decoded frame's pixels to 8-bit RGB, as a standard display shows them.

Axes: H and W pixels.
"""

import functools

import av
import numpy as np
from av.video.reformatter import Colorspace
from PIL import Image

from sdm_jax.video.images import on_white

# These are code points of ITU-T H.273, which FFmpeg's colour tags use.
_UNTAGGED, _PQ, _HLG, _SD_PRIMARIES, _BT2020 = 2, 16, 18, (5, 6), 9
# These matrices convert linear light from the primaries of BT.709, BT.2020 and Display P3.
_TO_BT709 = {
    1: np.eye(3),
    _BT2020: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    12: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],
}
_WHITE_NITS = 203  # This is the reference white of HDR in ITU-R BT.2408.
_KNEE = 0.8  # Light below this fraction of reference white is kept, and the rest is compressed.


def frame_to_rgb(frame: av.VideoFrame, opaque: bool = False) -> Image.Image:
    """Converts a frame to RGB, tone-mapping HDR. Transparent pixels are white unless `opaque`."""
    matrix = _assumed_matrix(frame)
    if frame.color_trc in (_PQ, _HLG):
        signal = frame.to_ndarray(format="rgb48le", src_colorspace=matrix, threads=1)
        pixels = _tone_map(signal, frame.color_trc, frame.color_primaries)
    else:
        pixels = frame.to_ndarray(format="rgb24", src_colorspace=matrix, threads=1)
    image = Image.fromarray(pixels)
    if not opaque and (
        frame.format.has_palette or any(x.is_alpha for x in frame.format.components)
    ):
        image.putalpha(Image.fromarray(frame.to_ndarray(format="rgba", threads=1)[..., 3]))
        return on_white(image)
    return image


def _assumed_matrix(frame: av.VideoFrame) -> Colorspace | None:
    """Returns the colour matrix that players assume for an untagged frame.

    None leaves the choice to the frame's tag, or to BT.601 if it has none.
    """
    if frame.colorspace != _UNTAGGED or frame.format.is_rgb or frame.format.has_palette:
        return None
    if frame.color_trc in (_PQ, _HLG):
        return Colorspace.BT2020
    short, long = sorted((frame.width, frame.height))
    is_hd = (long >= 1280 or short > 576) and frame.color_primaries not in _SD_PRIMARIES
    return Colorspace.ITU709 if is_hd else None


def _tone_map(signal: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Maps HDR uint16 [H, W, 3] to BT.709 uint8 [H, W, 3], with one curve for all content.

    PyAV's FFmpeg has no zscale filter. Its swscale takes seconds for each video to build a table,
    and then either clips all highlights or turns white to grey.
    """
    matrix = np.asarray(_TO_BT709.get(primaries, _TO_BT709[_BT2020]), np.float32)
    light = np.einsum("hwc,dc->dhw", _light_table(transfer)[signal], matrix).clip(min=0)
    # One gain for all three channels keeps the hue of highlights.
    peak = np.maximum(light.max(axis=0), _KNEE)
    headroom, excess = 1 - _KNEE, peak - _KNEE
    light *= (_KNEE + headroom * excess / (headroom + excess)) / peak
    return np.dstack(list((255 * light ** (1 / 2.4) + 0.5).astype(np.uint8)))


@functools.cache
def _light_table(transfer: int) -> np.ndarray:
    """Returns each 16-bit code's linear light by ITU-R BT.2100, float32 [65536]. White is 1."""
    code = np.linspace(0, 1, 1 << 16)
    if transfer == _PQ:
        root = code ** (1 / 78.84375)
        ratio = (root - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * root)
        nits = 10_000 * ratio ** (1 / 0.1593017578125)
    else:
        bright = (np.exp((code - 0.55991073) / 0.17883277) + 0.28466892) / 12
        # This is a display of 1,000 nits, with its system gamma applied to each channel.
        nits = 1000 * np.where(code <= 0.5, code**2 / 3, bright) ** 1.2
    return (nits / _WHITE_NITS).astype(np.float32)
