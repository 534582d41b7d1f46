"""Decodes a video as a player shows it: every frame upright, in 8-bit RGB, and with its time.

Axes: H and W pixels.
"""

import bisect
import dataclasses
import functools
from collections import deque
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import Colorspace
from PIL import Image

from sdm_jax.errors import UserError
from sdm_jax.video.containers import (
    Margins,
    has_container,
    has_flag,
    is_untimed,
    joined_files,
    main_track,
    open_container,
    track_decoder,
    track_margins,
)
from sdm_jax.video.images import (
    LazyImage,
    animation_frames,
    animation_kind,
    check_frame_size,
    on_white,
    resize_image,
)
from sdm_jax.video.notices import ASSUMED_FPS, Notices, as_user_error

_REORDER_DEPTH = 16  # This is the longest run of B-frames that encoders write.
# In a container whose clock may break, FFmpeg treats a jump of more seconds than these as a break.
_LONGEST_JUMP, _LONGEST_JUMP_BACK = 10, Fraction(1, 10)
_ORIENTED_ONCE = ("h264", "hevc", "vvc")  # These codecs state an orientation once for many frames.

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


class _Track(NamedTuple):
    """What all the frames of a track have in common."""

    aspect: Fraction  # This is the width of a pixel over its height.
    margins: Margins
    codec: str
    format: str
    clock_may_break: bool
    untimed: bool


class _Picture(NamedTuple):
    """A decoded frame with its timing, before it is converted to RGB."""

    frame: av.VideoFrame
    stamp: Fraction | None  # This is in seconds, on the track's own clock.
    duration: Fraction
    track: _Track


@dataclasses.dataclass(frozen=True, eq=False)
class DecodedFrame:
    """A `LazyImage` from a video file, which also gives the decoder's own `frame`."""

    path: Path
    frame: av.VideoFrame
    track: _Track
    orientation: bytes | None

    def __call__(self) -> Image.Image:
        """Returns the frame in RGB, cropped, with square pixels, and oriented for display."""
        path, frame, track = self.path, self.frame, self.track
        left, top, right, bottom = track.margins
        if min(track.margins) < 0 or left + right >= frame.width or top + bottom >= frame.height:
            left = top = right = bottom = 0
        width = max(1, round((frame.width - left - right) * track.aspect))
        check_frame_size(path, width, frame.height)
        with as_user_error(path, "a video"):
            try:
                # Screen recorders fill the fourth byte of raw pixels in AVI with zeros.
                image = frame_to_rgb(
                    frame, opaque=(track.format, track.codec) == ("avi", "rawvideo")
                )
            except av.FFmpegError as error:
                raise UserError(
                    f"{path}: its colours cannot be turned into RGB ({error.strerror}). "
                    "Convert it to H.264 in BT.709."
                ) from error
            if left or top or right or bottom:
                image = image.crop((left, top, frame.width - right, frame.height - bottom))
            image = resize_image(image, (image.height, width))
            return _oriented(image, self.orientation) if self.orientation else image


def decode(path: Path, source_fps: float | None = None) -> Iterator[tuple[float, LazyImage]]:
    """Yields a video's frames, each with its time in seconds from the first.

    There is at least one frame, and the times never decrease.

    Args:
        path: A video file, or an animated image.
        source_fps: The frame rate of a file that states none.
    """
    with as_user_error(path, "a video"):
        notices = Notices(path)
        if animation_kind(path):
            yield from animation_frames(path, source_fps, notices)
            return
        pictures = _pictures(path, Fraction(source_fps or ASSUMED_FPS))
        timed = _sort_times(_timed_frames(path, pictures, notices))
        for i, (seconds, load) in enumerate(timed):
            if i == 1 and load.track.untimed and not source_fps:
                notices.rate_assumed()
            yield float(seconds), load


def states_no_rate(path: Path) -> bool:
    """Returns whether the file has no frame rate of its own, so that `source_fps` applies to it.

    A file that cannot be read gives False.
    """
    try:
        with as_user_error(path, "a video"):
            if not path.is_file() or has_container(path):
                return False
            if animation_kind(path) == "TIFF":
                return True
            with open_container(path) as container:
                return is_untimed(container, main_track(path, container))
    except UserError:
        return False


def _pictures(path: Path, rate: Fraction) -> Iterator[_Picture | None]:
    """Yields the frames of every recording in the file, and None wherever there is damage."""
    starts, is_cut = joined_files(path)
    spans = deque(zip(starts, [*starts[1:], 0], strict=True))
    while spans:
        start, end = spans.popleft()
        try:
            with open_container(path, start, end) as container:
                stream = main_track(path, container, start, end)
                offsets: dict[int, list[int]] = {}
                yield from _track_pictures(path, start, container, stream, rate, offsets)
                if container.format.name == "mpegts":
                    spans += _continuation(path, start, stream.id, offsets)
        except UserError:
            if not start:
                raise
            yield None
    if is_cut:
        yield None


def _continuation(
    path: Path, start: int, pid: int, offsets: dict[int, list[int]]
) -> list[tuple[int, int]]:
    """Finds where an MPEG-TS recording continues under another PID, which PyAV cannot follow.

    It returns a list with that span of bytes, or an empty list if the recording does not continue.
    """
    last = offsets.get(pid, [0])[-1]
    if not last:
        return []
    known = {other for other, (first, _) in offsets.items() if first <= last}
    try:
        with open_container(path, start + last) as rest:
            new = [x for x in rest.streams.video if x.id not in known]
            goes_on = bool(new) and any(packet.size for packet in rest.demux(new))
    except (UserError, av.FFmpegError):
        return []
    # What lies between the last frame and the new track holds the table that names it.
    return [(start + last + 188, 0)] if goes_on else []


def _track_pictures(
    path: Path,
    start: int,
    container: InputContainer,
    stream: av.VideoStream,
    rate: Fraction,
    offsets: dict[int, list[int]],
) -> Iterator[_Picture | None]:
    """Yields one track's frames in the order they are shown, and None wherever there is damage.

    `offsets` receives the first and last offset of each video track's packets, by track number.
    """
    nth, codec = list(container.streams.video).index(stream), stream.codec_context
    track = _Track(
        stream.sample_aspect_ratio or Fraction(1),
        track_margins(path, start, stream.id, nth, codec.width, codec.height),
        codec.name,
        container.format.name,
        has_flag(container, "ts_discont"),
        is_untimed(container, stream),
    )
    decoder, last, tick = track_decoder(stream), None, stream.time_base or Fraction(0)
    usual_duration = 1 / Fraction(stream.guessed_rate or ASSUMED_FPS)

    def timed(frame: av.VideoFrame, pts: int | None) -> _Picture:
        if track.untimed:
            return _Picture(frame, None, 1 / rate, track)
        stamp = None if pts is None else pts * tick
        return _Picture(frame, stamp, max(frame.duration, 0) * tick or usual_duration, track)

    def decoded(packet: av.Packet | None) -> Iterator[_Picture | None]:
        nonlocal last
        try:
            for frame in decoder.decode(packet):
                last = last if frame.is_corrupt else frame
                yield None if frame.is_corrupt else timed(frame, frame.pts)
        except av.FFmpegError:
            yield None

    try:
        for packet in container.demux(container.streams.video if track.clock_may_break else stream):
            if packet.size and (pos := packet.pos) is not None:
                offsets.setdefault(packet.stream.id, [pos, pos])[1] = pos
            if packet.stream.index != stream.index:
                continue
            if not packet.size:  # It repeats a frame. A decoder would take it for the end.
                if last is not None and packet.pts is not None and not decoder.has_b_frames:
                    yield timed(last, packet.pts)
            elif packet.is_corrupt and not track.clock_may_break:
                # MPEG-TS is left out, since it also marks a packet at a join as corrupt.
                yield None
            else:
                yield from decoded(packet)
    except av.FFmpegError:
        yield None
    yield from decoded(None)


def _timed_frames(
    path: Path, pictures: Iterable[_Picture | None], notices: Notices
) -> Iterator[tuple[Fraction, DecodedFrame]]:
    """Puts the undamaged frames on one clock that starts at 0.

    Neighbouring frames may have swapped times, which `_sort_times` repairs.
    """
    recent: deque[Fraction] = deque(maxlen=_REORDER_DEPTH + 1)
    offset = end = Fraction(0)
    damaged, track = False, None
    orientation: bytes | None = None
    for picture in pictures:
        if picture is None:
            damaged = True
            if recent:  # If no frame ever decodes, an error takes the place of the notice.
                notices.damaged(float(end))
            continue
        if damaged and not recent:
            notices.damaged(0)
        frame = picture.frame
        check_frame_size(path, frame.width, frame.height)
        seconds = end if picture.stamp is None else picture.stamp + offset
        is_new = picture.track is not track
        if is_new or _clock_broke(picture, seconds, end, recent):
            if recent and (is_new or seconds != max(recent)):
                notices.joined(float(end))
                orientation = None
            offset += end - seconds
            seconds, track = end, picture.track
            recent.clear()
        if not recent or seconds >= max(recent):
            end = seconds + picture.duration
        recent.append(seconds)
        inherited = orientation if picture.track.codec in _ORIENTED_ONCE else None
        orientation = _display_matrix(frame) or inherited
        yield seconds, DecodedFrame(path, frame, picture.track, orientation)
    if not recent:
        raise UserError(f"{path}: no frame decodes, so it is cut short or damaged. Fetch it again.")


def _clock_broke(
    picture: _Picture, seconds: Fraction, end: Fraction, recent: deque[Fraction]
) -> bool:
    """Returns whether a frame is on another clock than those before it, as in joined recordings."""
    if seconds <= min(recent):  # Reordered frames never reach back this far.
        return True
    if not picture.track.clock_may_break:
        return False
    went_back = picture.frame.key_frame and seconds < max(recent) - _LONGEST_JUMP_BACK
    return went_back or seconds > end + _LONGEST_JUMP


def _sort_times(
    timed: Iterable[tuple[Fraction, DecodedFrame]],
) -> Iterator[tuple[Fraction, DecodedFrame]]:
    """Sorts the times but keeps the frames' order, since AVI stamps B-frames in stored order."""
    times: list[Fraction] = []
    frames: deque[DecodedFrame] = deque()
    for seconds, frame in timed:
        bisect.insort(times, seconds)
        frames.append(frame)
        if len(frames) > _REORDER_DEPTH:
            yield times.pop(0), frames.popleft()
    yield from zip(times, frames, strict=True)


def _display_matrix(frame: av.VideoFrame) -> bytes | None:
    # `frame.side_data` would tie the frame into a cycle, and keep its pixels until a collection.
    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    return None if matrix is None else bytes(matrix)


def _oriented(image: Image.Image, matrix: bytes) -> Image.Image:
    """Rotates and mirrors an image as a display matrix says."""
    # The stored (x, y) is shown at (a x + c y, b x + d y). `frame.rotation` would lose mirroring.
    (a, b), (c, d) = np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2].tolist()
    if abs(b) > abs(a):
        image, a, d = image.transpose(Image.Transpose.TRANSPOSE), c, b
    if a < 0:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if d < 0:
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return image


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
