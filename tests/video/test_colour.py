"""How a frame is shown: its colours, transparency, crop and orientation."""

import struct

import av
import numpy as np
import pytest

from sdm_jax.video.reading import read_video
from tests.videos import NOISE, animate, numbered, remux, write

LOSSLESS = dict(codec="png", pix_fmt="rgb24")
BT709_TO_BT2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]


def frames_of(path):
    return read_video(path, 10, None)[0]


def flat(rgb, kr, kb, size=(64, 48)):
    """A 10-bit frame of one colour, from R'G'B' between 0 and 1."""
    y = np.dot(rgb, [kr, 1 - kr - kb, kb])
    chroma = [(rgb[2] - y) / (1 - kb), (rgb[0] - y) / (1 - kr)]
    frame = av.VideoFrame(*size, "yuv420p10le")
    for plane, x in zip(frame.planes, [64 + 876 * y, *(512 + 448 * np.array(chroma))], strict=True):
        np.frombuffer(plane, np.uint16)[:] = round(x)
    return frame


def pq(nits):
    power = (nits / 10_000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def hlg(nits):
    scene = (nits / 1000) ** (1 / 1.2)
    log = 0.17883277 * np.log(np.maximum(12 * scene, 1) - 0.28466892) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), log)


@pytest.mark.parametrize(("transfer", "curve"), [(16, pq), (18, hlg)])
def test_hdr_keeps_its_colours_and_its_highlights(tmp_path, transfer, curve):
    colours = np.array([[118] * 3, [200, 40, 40], [40, 160, 60], [40, 40, 200], [0] * 3])
    nits = 203 * (colours / 255) ** 2.4 @ np.transpose(BT709_TO_BT2020)
    whites = np.repeat([[203], [300], [1000]], 3, axis=1)
    frames = [flat(curve(x), 0.2627, 0.0593) for x in [*nits, *whites]]
    tags = dict(colorspace=9, color_primaries=9, color_trc=transfer, pix_fmt="yuv420p10le")
    seen = frames_of(write(tmp_path / "a.mov", frames, options={"qp": "0"}, **tags))[:, 8, 8]
    np.testing.assert_allclose(seen[:5], colours, atol=7)
    assert 240 < seen[5, 0] < seen[6, 0] < seen[7, 0]


@pytest.mark.parametrize(
    ("size", "kr", "kb"),
    [((1280, 720), 0.2126, 0.0722), ((720, 1280), 0.2126, 0.0722), ((480, 854), 0.299, 0.114)],
)
def test_untagged_colour_is_bt709_in_hd_only(tmp_path, size, kr, kb):
    frame = flat(np.array([220, 60, 30]) / 255, kr, kb, size)
    path = write(tmp_path / "a.mp4", [frame], pix_fmt="yuv420p10le", options={"qp": "1"})
    np.testing.assert_allclose(frames_of(path)[0, 8, 8], [220, 60, 30], atol=3)


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"),
    [
        *((f"a.{suffix}", None, None) for suffix in ("apng", "gif", "webp", "avif")),
        ("a.webm", "libvpx-vp9", "yuva420p"),
        ("a.mov", "prores_ks", "yuva444p10le"),
        ("a.mov", "qtrle", "argb"),
    ],
)
def test_what_is_transparent_is_white(tmp_path, name, codec, pix_fmt):
    frames = np.tile(np.uint8([0, 255, 0, 0]), (2, 48, 64, 1))
    frames[0, :, :32], frames[1, :, :32] = (200, 40, 40, 255), (40, 40, 200, 255)
    if codec:
        pictures = [av.VideoFrame.from_ndarray(x, format="rgba") for x in frames]
        path = write(tmp_path / name, pictures, codec, pix_fmt=pix_fmt)
    else:
        path = animate(tmp_path / name, frames)
    seen = frames_of(path)
    np.testing.assert_allclose(seen[:, 8, 8], frames[:, 8, 8, :3], atol=8)
    np.testing.assert_allclose(seen[:, 8, 56], 255, atol=3)


def with_clean_aperture(path, width, height, dx, dy, tag=b"png "):
    """The movie box is last in the file, so it can grow without moving any frame."""
    data = bytearray(path.read_bytes())
    box = struct.pack(">I4s8i", 40, b"clap", width, 1, height, 1, dx, 1, dy, 1)
    at = data.rindex(b"moov")
    for kind in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", tag):
        at = data.index(kind, at)
        length = int.from_bytes(data[at - 4 : at])
        data[at - 4 : at] = (length + len(box)).to_bytes(4)
    data[at + 82 : at + 82] = box
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("turns", [0, 1])
def test_a_clean_aperture_is_cut_out_before_turning(tmp_path, turns):
    path = write(tmp_path / "a.mov", [NOISE], matrix=(90 * turns,), **LOSSLESS)
    seen = frames_of(with_clean_aperture(path, 40, 30, -4, 3))[0]
    np.testing.assert_array_equal(seen, np.rot90(NOISE[12:42, 8:48], turns))


def test_a_matroska_crop_is_cut_out(tmp_path):
    whole = frames_of(source := write(tmp_path / "a.mp4", [NOISE]))
    path = remux(with_clean_aperture(source, 40, 30, -4, 3, b"avc1"), tmp_path / "a.mkv", "null")
    np.testing.assert_array_equal(frames_of(path), whole[:, 12:42, 8:48])


@pytest.mark.parametrize(
    ("setting", "turn"),
    [
        ("rotate=90", lambda x: np.rot90(x, axes=(1, 2))),
        ("rotate=180", lambda x: x[:, ::-1, ::-1]),
        ("flip=horizontal", lambda x: x[:, :, ::-1]),
        ("flip=vertical", lambda x: x[:, ::-1]),
    ],
)
def test_an_orientation_in_the_stream_lasts(tmp_path, setting, turn):
    plain = write(tmp_path / "a.mp4", [np.vstack([x, NOISE]) for x in numbered(6)])
    path = remux(plain, tmp_path / "b.mp4", f"h264_metadata=display_orientation=insert:{setting}")
    np.testing.assert_array_equal(frames_of(path), turn(frames_of(plain)))
