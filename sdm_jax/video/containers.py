"""Opens a video file with FFmpeg, and chooses its main video track.

PyAV exposes neither a track's crop nor where a file should end, so those two are read here from the
containers' own headers. Copying the track to a muxer would reveal its crop only for some codecs,
and FFmpeg stops without a word where one MP4 was appended to another.
"""

import collections
import itertools
import math
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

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

_EBML, _SEGMENT, _TRACKS, _TRACK, _TRACK_VIDEO = 0x1A45DFA3, 0x18538067, 0x1654AE6B, 0xAE, 0xE0
_PIXEL_CROPS = (0x54CC, 0x54BB, 0x54DD, 0x54AA)  # These are in the order of `Margins`.
_CLUSTER, _BLOCK_GROUP, _SIMPLE_BLOCK = 0x1F43B675, 0xA0, 0xA3
# A file counts as cut only if an element of one of these kinds runs past its end, because cameras
# append bytes that are not an element at all.
_MEDIA = (
    *(b"mdat", b"moof", b"AVI ", b"AVIX", b"tag", b"data"),
    *(_SEGMENT, _CLUSTER, _BLOCK_GROUP, _SIMPLE_BLOCK),
)
_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"styp")
_ASF_HEADER, _ASF_DATA = bytes.fromhex("3026b2758e66cf11"), bytes.fromhex("3626b2758e66cf11")
_SAMPLE_ENTRY_BYTES = 78  # These come before the boxes of an MP4 video sample entry.
_LARGEST_OGG_PAGE = 65307
_LAST_BYTES = {b"GIF8": b"\0;", b"\x89PNG": b"IEND", b"\xff\xd8": b"\xff\xd9"}  # GIF, APNG, MJPEG

Margins = tuple[int, int, int, int]  # the pixels to remove at the left, top, right and bottom
NO_MARGINS: Margins = (0, 0, 0, 0)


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
    stream = max(streams, key=lambda x: (Disposition.default in x.disposition, math.prod(_size(x))))
    check_frame_size(path, *_size(stream))
    return stream


def _size(stream: av.VideoStream) -> tuple[int, int]:
    return stream.codec_context.width, stream.codec_context.height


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


class _Element(NamedTuple):
    """A part of a container, such as an MP4 box, with its offsets in bytes."""

    kind: bytes | int
    start: int
    body: int
    end: int


def has_container(path: Path) -> bool:
    """Returns whether the file starts as MP4, Matroska, RIFF, FLV or ASF, which all store times."""
    with path.open("rb") as file:
        return next(_top_level(file, 12), None) is not None


def joined_files(path: Path) -> tuple[list[int], bool]:
    """Returns the offsets of the files concatenated in this one, and whether the last is cut."""
    size, starts, end = path.stat().st_size, [0], 0
    with path.open("rb") as file:
        for element in _top_level(file, size):
            end = element.end if element.kind in _MEDIA or element.end <= size else size
            if element.start and element.kind in (b"ftyp", b"AVI ", b"FLV", b"ASF", _EBML):
                starts.append(element.start)
        is_cut = end > size if end else _stream_is_cut(file, size)
        return starts, is_cut


def track_margins(
    path: Path, start: int, track_id: int, nth: int, width: int, height: int
) -> Margins:
    """Returns a track's crop, from an MP4 clean aperture or from Matroska's PixelCrop.

    Args:
        path: The file.
        start: The offset at which the container starts, from `joined_files`.
        track_id: The track's number, by which it is found in MP4.
        nth: Its place among the video tracks, by which it is found in Matroska.
        width: Its width in pixels before the crop.
        height: Its height in pixels before the crop.
    """
    size = path.stat().st_size
    with path.open("rb") as file:
        head = _bytes_at(file, start, 8)
        try:
            if head[4:] in _FIRST_BOXES:
                return _clean_aperture(file, start, size, track_id, width, height)
            if int.from_bytes(head[:4], "big") == _EBML:
                return _pixel_crop(file, start, size, nth)
        except (StopIteration, struct.error, ZeroDivisionError):  # The crop is absent or broken.
            pass
    return NO_MARGINS


def _clean_aperture(
    file: BinaryIO, start: int, size: int, track_id: int, width: int, height: int
) -> Margins:
    """Reads the margins from the `clap` box of an MP4 track."""

    def inside(box: _Element, *kinds: bytes, skip: int = 0) -> _Element:
        for kind in kinds:
            box = next(x for x in _boxes(file, box.body + skip, box.end) if x.kind == kind)
        return box

    movie = inside(_Element(b"", start, start, size), b"moov")
    for track in [x for x in _boxes(file, movie.body, movie.end) if x.kind == b"trak"]:
        header = _bytes_at(file, inside(track, b"tkhd").body, 24)
        if struct.unpack_from(">I", header, 20 if header[0] else 12) == (track_id,):
            entries = inside(track, b"mdia", b"minf", b"stbl", b"stsd")
            entry = next(_boxes(file, entries.body + 8, entries.end))
            aperture = inside(entry, b"clap", skip=_SAMPLE_ENTRY_BYTES)
            ratios = struct.unpack(">8i", _bytes_at(file, aperture.body, 32))
            w, h, dx, dy = (a / b for a, b in zip(ratios[::2], ratios[1::2], strict=True))
            x, y = (width - w) / 2, (height - h) / 2
            left, top = int(x + dx), int(y + dy)
            return left, top, width - left - round(w), height - top - round(h)
    return NO_MARGINS


def _pixel_crop(file: BinaryIO, start: int, size: int, nth: int) -> Margins:
    """Reads the margins from the PixelCrop elements of the `nth` Matroska video track."""

    def inside(element: _Element, kind: int) -> Iterator[_Element]:
        return (x for x in _ebml(file, element.body, min(element.end, size)) if x.kind == kind)

    segment = next(inside(_Element(0, start, start, size), _SEGMENT))
    tracks = next(inside(segment._replace(end=size), _TRACKS))
    videos = (x for track in inside(tracks, _TRACK) for x in inside(track, _TRACK_VIDEO))
    video = next(itertools.islice(videos, nth, None))

    def unsigned(element: _Element) -> int:
        length = min(element.end - element.body, 8)
        return int.from_bytes(_bytes_at(file, element.body, length), "big")

    left, top, right, bottom = (sum(map(unsigned, inside(video, kind))) for kind in _PIXEL_CROPS)
    return left, top, right, bottom


def _stream_is_cut(file: BinaryIO, size: int) -> bool:
    """Returns whether a file is cut short, in formats with no single element around the frames."""
    head = _bytes_at(file, 0, 1024)
    if head.startswith(b"OggS"):  # The last page is marked as such.
        tail = _bytes_at(file, max(size - _LARGEST_OGG_PAGE, 0), _LARGEST_OGG_PAGE)
        page = tail[tail.rfind(b"OggS\0") :]
        if len(page) < 27 or not page[5] & 4:
            return True
        return len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    for opening, closing in _LAST_BYTES.items():
        if head.startswith(opening):
            return closing not in _bytes_at(file, max(size - 64, 0), 64)
    for first, packet in ((0, 188), (4, 192)):  # MPEG-TS is made of packets of one size.
        if head[first::packet][:4] == b"GGGG":
            return size % packet != 0
    return False


def _top_level(file: BinaryIO, size: int) -> Iterator[_Element]:
    """Iterates over the file's outermost elements. An unknown format has none."""
    head = _bytes_at(file, 0, 8)
    if head[4:] in _FIRST_BOXES:
        return _boxes(file, 0, size)
    if head.startswith(b"RIFF"):
        return _riffs(file)
    if head.startswith(b"FLV"):
        return _flv_tags(file)
    if head == _ASF_HEADER:
        return _asf_objects(file, size)
    return _ebml(file, 0, size) if int.from_bytes(head[:4], "big") == _EBML else iter(())


def _boxes(file: BinaryIO, at: int, end: int) -> Iterator[_Element]:
    """Yields the MP4 boxes between two offsets."""
    while at + 8 <= end and len(head := _bytes_at(file, at, 16)) >= 8:
        length, body = int.from_bytes(head[:4], "big") or end - at, at + 8
        if length == 1:
            length, body = int.from_bytes(head[8:], "big"), at + 16
        if length < 8:
            return
        yield _Element(head[4:8], at, body, at + length)
        at += length


def _riffs(file: BinaryIO) -> Iterator[_Element]:
    at = 0
    while (head := _bytes_at(file, at, 12)).startswith(b"RIFF"):
        length = int.from_bytes(head[4:8], "little")
        if length == 0xFFFFFFFF:  # It was written to a pipe.
            length = max(file.seek(0, os.SEEK_END) - at - 8, 0)
        yield _Element(head[8:], at, at + 12, at + 8 + length)
        at += 8 + length + length % 2


def _flv_tags(file: BinaryIO) -> Iterator[_Element]:
    at = 0
    while head := _bytes_at(file, at, 4):
        if head.startswith(b"FLV"):
            kind, length = b"FLV", 13
        elif head[0] in (8, 9, 18):  # These are sound, video and metadata.
            kind, length = b"tag", 15 + int.from_bytes(head[1:], "big")
        else:
            return
        yield _Element(kind, at, at, at + length)
        at += length


def _asf_objects(file: BinaryIO, size: int) -> Iterator[_Element]:
    at, kinds = 0, {_ASF_HEADER: b"ASF", _ASF_DATA: b"data"}
    while at < size and (length := int.from_bytes(_bytes_at(file, at + 16, 8), "little")) >= 24:
        yield _Element(kinds.get(_bytes_at(file, at, 8), b""), at, at + 24, at + length)
        at += length


def _ebml(file: BinaryIO, at: int, end: int) -> Iterator[_Element]:
    """Yields the Matroska (EBML) elements between two offsets.

    An element of unknown length, as in a live recording, is followed by its own children.
    """
    while at < end and (head := _bytes_at(file, at, 12)):
        kind_bytes = 9 - head[0].bit_length()
        if kind_bytes > 4 or len(head) <= kind_bytes or not head[kind_bytes]:
            return
        length_bytes = 9 - head[kind_bytes].bit_length()
        unknown = (1 << 7 * length_bytes) - 1
        length = int.from_bytes(head[kind_bytes : kind_bytes + length_bytes], "big") & unknown
        body = at + kind_bytes + length_bytes
        after = body if length == unknown else body + length
        yield _Element(int.from_bytes(head[:kind_bytes], "big"), at, body, after)
        at = after


def _bytes_at(file: BinaryIO, at: int, count: int) -> bytes:
    file.seek(at)
    return file.read(count)
