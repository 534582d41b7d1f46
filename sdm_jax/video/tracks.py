"""Opens a video file with FFmpeg, and chooses its main video track."""

import collections
import itertools
from pathlib import Path
from typing import Any

import av
from av.container import InputContainer
from av.stream import Disposition

from sdm_jax.errors import UserError
from sdm_jax.video.images import check_frame_size

_OPEN_OPTIONS = {
    "protocol_whitelist": "file",  # A playlist can name any URL.
    "live_start_index": "0",  # A playlist with no end mark is read from its start,
    "m3u8_hold_counters": "2",  # and is not watched for more. With 1 it would not open.
    "pattern_type": "none",  # A % in a name does not stand for a sequence of files.
    "correct_ts_overflow": "0",  # It would turn a jump back in MPEG-TS into 26 hours forward.
}
# PyAV 18, the last for Python 3.11, fails on tags that are not UTF-8; 19 dropped the argument.
_LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__ < "19" else {}
_COVERS = Disposition.attached_pic | Disposition.timed_thumbnails
_SURVEYED_PACKETS = 300
_UNTIMED_FORMATS = ("mjpeg", "mjpeg_2000", "mpjpeg", "image2")  # FFmpeg makes up their times.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own ones drop the alpha.


def open_container(path: Path, start: int = 0, end: int = 0) -> InputContainer:
    """Opens the bytes from `start` to `end` as a file of their own.

    An `end` of 0 stands for the end of the file.
    """
    # FFmpeg would take the start of a relative `a:b.mp4` for a protocol.
    name, options = str(path.absolute()), _OPEN_OPTIONS
    if start or end:
        name = f"subfile,,start,{start},end,{end},,:{name}"
        options = options | {"protocol_whitelist": "file,subfile"}
    try:
        return av.open(name, options=options, **_LENIENT_TAGS)
    except av.FFmpegError as error:
        raise UserError(
            f"{path}: cannot be opened as a video ({error.strerror}). It may be cut short, or a "
            "web page saved under a video's name: check that it plays, or fetch it again."
        ) from error


def main_track(
    path: Path, container: InputContainer, start: int = 0, end: int = 0
) -> av.VideoStream:
    """Chooses the default video track, or else the largest, or else the first.

    Cover art and thumbnails are never chosen.

    Args:
        path: The file.
        container: The file, opened by `open_container`.
        start: The offset from which `container` was opened.
        end: The offset up to which it was opened, or 0 for the end of the file.
    """
    streams = [x for x in container.streams.video if not x.disposition & _COVERS]
    if not streams or container.format.name == "tty":  # FFmpeg can play a text file as a video.
        raise UserError(f"{path}: has no video stream. Give a video, not sound or text.")
    if len(streams) > 1:
        with open_container(path, start, end) as reopened:
            moving = _moving_tracks(reopened, [x.index for x in streams])
        streams = [x for x in streams if x.index in moving] or streams
    streams = [x for x in streams if x.codec_context is not None]
    if not streams:
        raise UserError(f"{path}: uses a codec that PyAV cannot decode. Convert it to H.264.")
    stream = max(streams, key=lambda x: (Disposition.default in x.disposition, x.width * x.height))
    check_frame_size(path, stream.width, stream.height)
    return stream


def _moving_tracks(container: InputContainer, indices: list[int]) -> set[int]:
    """Returns the tracks with many frames. It counts packets, since most headers give no count."""
    offsets: dict[int, list[int]] = collections.defaultdict(list)
    try:
        for packet in itertools.islice(container.demux(streams=indices), _SURVEYED_PACKETS):
            if packet.size:
                offsets[packet.stream.index].append(packet.pos or 0)
    except av.FFmpegError:  # Decoding meets the same damage, and reports it.
        pass
    offsets = {i: x for i, x in offsets.items() if len(x) > 1}
    if offsets and container.format.name == "mpegts":
        # A track that starts after another has ended only continues the recording.
        first_ends = min(max(x) for x in offsets.values())
        offsets = {i: x for i, x in offsets.items() if min(x) <= first_ends}
    most = max(map(len, offsets.values()), default=0)
    return {i for i, x in offsets.items() if len(x) > most / 4}


def track_decoder(stream: av.VideoStream) -> av.VideoCodecContext:
    """Returns the track's own decoder, or for WebM with alpha one that also reads the alpha."""
    own = decoder = stream.codec_context
    tags = {key.lower(): value for key, value in stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and _ALPHA_DECODERS.get(own.name) in av.codecs_available:
        decoder = av.CodecContext.create(_ALPHA_DECODERS[own.name], "r")  # type: ignore[assignment]
        for tag in ("color_range", "color_primaries", "color_trc", "colorspace"):
            setattr(decoder, tag, getattr(own, tag))
    decoder.thread_count = 1  # With threads, some damage goes unreported.
    return decoder


def is_untimed(container: InputContainer, stream: av.VideoStream) -> bool:
    """Returns whether this is a raw stream that gives neither times nor a rate."""
    name = container.format.name
    if name in _UNTIMED_FORMATS or name.endswith("_pipe"):
        return True
    return has_flag(container, "no_timestamps") and not stream.codec_context.framerate


def has_flag(container: InputContainer, name: str) -> bool:
    """Returns whether the container's format has this member of `av.format.Flags`."""
    return bool(container.format.flags & getattr(av.format.Flags, name).value)
