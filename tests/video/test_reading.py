import math
import random
import socket
import subprocess
import sys
import tracemalloc
from fractions import Fraction
from pathlib import Path
from unittest.mock import Mock

import av
import numpy as np
import pytest
from PIL import Image

from sdm_jax.errors import UserError
from sdm_jax.video import decoding, images
from sdm_jax.video.reading import iter_frames, pick_by_time, read_video, slower_rate
from tests.helpers import write_frames
from tests.videos import (
    B_FRAMES,
    NOISE,
    join,
    numbered,
    numbers,
    packet_spans,
    shown,
    write,
    write_with_sound,
)


@pytest.fixture
def refused(capfd):
    def check(path, cause, **arguments):
        capfd.readouterr()
        with pytest.raises(UserError, match=cause) as caught:
            read_video(path, **arguments)
        assert str(caught.value).startswith(f"{path}: ")
        assert "\n" not in str(caught.value)
        assert capfd.readouterr() == ("", "")

    return check


# Time


@pytest.mark.parametrize(
    ("name", "codec", "settings"),
    [
        ("a.mp4", "libx264", {"options": B_FRAMES}),
        ("a.mp4", "libx264", {"pix_fmt": "yuv420p10le"}),
        ("a.mp4", "libx264", {"pix_fmt": "yuv444p"}),
        ("a.mkv", "ffv1", {"pix_fmt": "gray"}),
        ("a.webm", "libvpx-vp9", {}),
        ("a.gif", "gif", {"pix_fmt": "rgb8"}),
        ("a.mpg", "mpeg1video", {"max_b_frames": 2, "options": {"strict": "-1"}}),
        ("unstamped.h264", "libx264", {"options": B_FRAMES}),
        ("scrambled.avi", "libx264", {"options": B_FRAMES}),
        ("scrambled.avi", "libx264", {"options": {"x264-params": "bframes=16:b-adapt=0"}}),
    ],
)
def test_every_frame_comes_in_order_at_its_time(tmp_path, name, codec, settings):
    path = write(tmp_path / name, numbered(41), codec, **settings)
    assert shown(path, fps=10) == list(range(41))
    assert shown(path) == list(range(0, 41, 5))


def test_the_three_ways_to_read_agree(tmp_path):
    path = write(tmp_path / "a.mp4", numbered(15))
    frames, times = read_video(path)
    assert (frames.shape, frames.dtype, times.dtype) == ((3, 224, 224, 3), np.uint8, np.float64)
    assert times.tolist() == [0, 0.5, 1]
    np.testing.assert_array_equal(frames, list(iter_frames(str(path))))
    np.testing.assert_array_equal(frames, images.resize(read_video(path, size=None)[0], 224))


def test_one_frame_is_a_video(tmp_path):
    assert shown(write(tmp_path / "a.mp4", numbered(1, start=7))) == [7]


@pytest.mark.parametrize("start", [0, 7_200_123])
def test_variable_rate_is_picked_by_time_from_the_first_frame(tmp_path, start):
    millis = [start + time for time in [0, 20, 40, 480, 700, 1040, 3300, 3999]]
    path = write(tmp_path / "a.mkv", numbered(8), millis=millis)
    assert shown(path) == [0, 3, 5, 5, 5, 5, 5, 6, 7]


@pytest.mark.parametrize("first_start", [0, 100_000])
@pytest.mark.parametrize("first_length", [5, 30])
def test_joined_streams_play_one_after_the_other(tmp_path, first_start, first_length):
    millis = [first_start + 100 * i for i in range(first_length)]
    first = write(tmp_path / "a.ts", numbered(first_length), millis=millis)
    second = write(tmp_path / "b.ts", numbered(20, start=first_length))
    assert shown(join(tmp_path / "c.ts", first, second), fps=10) == list(range(first_length + 20))


def brute_force(times, fps):
    targets = [k / fps for k in range(math.floor((times[-1] + Fraction(1, 1000)) * fps) + 1)]
    return [
        min((abs(time - t), i) for i, time in enumerate(times) if time <= t + 1 / (2 * fps))[1]
        for t in targets
    ]


def test_picking_matches_brute_force():
    rng = random.Random(0)
    for _ in range(300):
        fps = Fraction(rng.choice(["1/2", "2", "3", "10", "30000/1001"]))
        times = [Fraction(0)]
        for _ in range(rng.randrange(12)):
            times.append(times[-1] + Fraction(rng.choice([1, 33, 40, 100, 250, 499, 1500]), 1000))
        picked = pick_by_time(((float(time), i) for i, time in enumerate(times)), float(fps))
        assert list(picked) == brute_force(times, fps), (times, fps)


# Picture


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_the_display_matrix_is_applied(tmp_path, turns, mirrored):
    lossless = {"codec": "png", "pix_fmt": "rgb24"}
    path = write(tmp_path / "a.mov", [NOISE], matrix=(90 * turns, mirrored), **lossless)
    expected = np.rot90(NOISE, turns)[:, :: -1 if mirrored else 1]
    np.testing.assert_array_equal(read_video(path, size=None)[0][0], expected)


@pytest.mark.parametrize("turns", [0, 1])
def test_pixels_are_made_square_before_turning(tmp_path, turns):
    path = write(
        tmp_path / "a.mp4", numbered(1, 77), matrix=(90 * turns,), sample_aspect_ratio=Fraction(2)
    )
    frames = np.rot90(read_video(path, size=None)[0], -turns, axes=(1, 2))
    assert frames.shape == (1, 48, 128, 3)
    assert numbers(frames) == [77]


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(("colorspace", "kr", "kb"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114)])
@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv444p", "yuv420p10le"])
def test_colours_follow_the_tags(tmp_path, pix_fmt, colorspace, kr, kb, full_range):
    r, g, b = colour = np.array([220, 60, 30])
    y = kr * r + (1 - kr - kb) * g + kb * b
    chroma = np.array([(b - y) / (1 - kb), (r - y) / (1 - kr)]) / 2
    yuv = [y, *(128 + chroma)] if full_range else [16 + y * 219 / 255, *(128 + chroma * 224 / 255)]
    scale, dtype = (4, np.uint16) if "10" in pix_fmt else (1, np.uint8)
    frame = av.VideoFrame(64, 48, pix_fmt)
    for plane, value in zip(frame.planes, yuv, strict=True):
        np.frombuffer(plane, dtype)[:] = round(value * scale)
    tags = {"colorspace": colorspace, "color_range": 2 if full_range else 1}
    path = write(tmp_path / "a.mp4", [frame], pix_fmt=pix_fmt, options={"qp": "1"}, **tags)
    np.testing.assert_allclose(read_video(path, size=None)[0][0, 8, 8], colour, atol=3)


def test_a_change_of_size_keeps_the_first(tmp_path):
    small = write(tmp_path / "a.h264", numbered(10))
    large = write(tmp_path / "b.h264", numbered(10, start=10, height=64, width=128))
    frames, _ = read_video(join(tmp_path / "c.h264", small, large), size=None)
    assert frames.shape == (4, 48, 64, 3)
    assert numbers(frames) == [0, 5, 10, 15]


# Files and folders


def test_sound_may_come_first(tmp_path):
    assert shown(write_with_sound(tmp_path / "a.mp4", "libx264", numbered(11))) == [0, 5, 10]


@pytest.mark.parametrize("name", ["a b é.mp4", "-i.mp4", "take:1.mp4", "100%d.mp4", "%03d.png"])
def test_odd_names_are_only_names(tmp_path, monkeypatch, name):
    if name.endswith("png"):
        Image.fromarray(next(numbered(1, start=7))).save(tmp_path / name)
    else:
        write(tmp_path / "plain.mp4", numbered(1, start=7)).rename(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    assert shown(name) == [7]


def test_tags_need_not_be_utf8(tmp_path):
    path = write(tmp_path / "a.avi", numbered(6), "mpeg4")
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"L\xe4vf"))
    assert shown(path) == [0, 5]


def test_a_folder_is_a_video_given_its_rate(tmp_path, refused):
    refused(tmp_path, "no images", source_fps=10)
    for i, frame in enumerate(numbered(12)):
        Image.fromarray(frame).save(tmp_path / f"{i}.png")
    (tmp_path / "3.png").write_text("never picked, so never read")
    assert numbers(read_video(tmp_path, source_fps=10)[0]) == [0, 5, 10]
    refused(tmp_path, "Give source_fps")
    refused(tmp_path, "source_fps is 0", source_fps=0)


def test_an_unfinished_playlist_is_read_whole_and_not_waited_for(tmp_path):
    for i in range(5):
        write(tmp_path / f"{i}.ts", numbered(10, start=10 * i))
    entries = "".join(f"#EXTINF:1,\n{i}.ts\n" for i in range(5))
    (tmp_path / "a.m3u8").write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n{entries}")
    assert shown(tmp_path / "a.m3u8") == list(range(0, 50, 5))


# Mistakes


def test_what_is_not_a_video_is_named(tmp_path, refused):
    refused(tmp_path / "absent.mp4", "No such file")
    for name, text, cause in [
        ("empty.mp4", "", "is empty"),
        ("page.mp4", "<!DOCTYPE html><html><body>Sign in</body></html>", "web page"),
        ("notes.txt", "Some notes.\n" * 500, "no video stream"),
    ]:
        (tmp_path / name).write_text(text)
        refused(tmp_path / name, cause)
    refused(write_with_sound(tmp_path / "sound.mp4"), "no video stream")
    cover = {"pix_fmt": "rgb24", "disposition": av.stream.Disposition.attached_pic}
    refused(write_with_sound(tmp_path / "song.mp4", "png", [NOISE], **cover), "no video stream")


def test_an_unknown_codec_is_named(tmp_path, refused):
    path = write(tmp_path / "a.avi", numbered(3), "mpeg4")
    path.write_bytes(path.read_bytes().replace(b"FMP4", b"QQQQ"))
    refused(path, "codec")


@pytest.mark.parametrize(("name", "muxer"), [("a.mp4", {"movflags": "faststart"}), ("a.avi", {})])
def test_a_cut_before_the_first_frame_is_refused(tmp_path, refused, name, muxer):
    frames = [np.roll(NOISE, i, axis=1) for i in range(40)]
    path = write(tmp_path / name, frames, muxer=muxer, max_b_frames=0)
    data, spans = path.read_bytes(), packet_spans(path)
    path.write_bytes(data[: spans[0][0] + 20])
    refused(path, "cut short")


@pytest.mark.parametrize(
    ("codec", "settings"),
    [
        ("libx264", {"options": B_FRAMES}),
        ("libx264", {"options": {"x264-params": B_FRAMES["x264-params"] + ":open-gop=1"}}),
        ("libx265", {"options": {"x265-params": "keyint=10:scenecut=0:log-level=none"}}),
        ("mpeg2video", {"gop_size": 10, "max_b_frames": 2}),
    ],
)
def test_a_stream_joined_midway_starts_at_its_next_keyframe(tmp_path, codec, settings):
    path = write(tmp_path / "a.ts", numbered(40), codec, **settings)
    path.write_bytes(path.read_bytes()[packet_spans(path)[3][0] :])
    frames = shown(path, fps=10)
    assert frames[0] <= 12
    assert frames == list(range(frames[0], 40))


def test_huge_frames_are_refused(tmp_path, refused, monkeypatch):
    small = write(tmp_path / "a.h264", numbered(100))
    huge = write(tmp_path / "b.h264", numbered(1, height=16, width=8200))
    refused(join(tmp_path / "c.h264", small, huge), "limit of 8192")
    wide = write(tmp_path / "wide.mp4", numbered(1, width=4000), sample_aspect_ratio=Fraction(3))
    refused(wide, "12000x48 is past the limit")
    monkeypatch.delattr(decoding, "_track_pictures")  # If the header tells, nothing is decoded.
    refused(huge, "8200x16 is past the limit of 8192")


@pytest.mark.parametrize("count", [20, 1200])
def test_a_file_of_over_1000_frames_a_second_is_refused(tmp_path, refused, count):
    path, frames = tmp_path / "a.y4m", (b"FRAME\n" + bytes(256)) * count
    path.write_bytes(b"YUV4MPEG2 W16 H16 F2000:1 Cmono\n" + frames)
    refused(path, "limit of 1000 frames a second")
    path.write_bytes(b"YUV4MPEG2 W16 H16 F1000:1 Cmono\n" + frames)
    assert len(read_video(path, 100, None)[0]) == count // 10 + 1
    refused(path, "source_fps is 1001", source_fps=1001)


@pytest.mark.parametrize("error", [TypeError("two\nlines"), MemoryError(), KeyError(3)])
@pytest.mark.parametrize("target", [(av, "open"), (Image, "fromarray"), (Image.Image, "resize")])
def test_any_exception_becomes_one_line(tmp_path, refused, monkeypatch, target, error):
    path = write(tmp_path / "a.mp4", numbered(2))
    monkeypatch.setattr(*target, Mock(side_effect=error))
    refused(path, r"cannot be read as a video \(\w+\)")


def test_a_wild_timestamp_is_refused(tmp_path, refused):
    path = write(tmp_path / "a.mkv", numbered(3), millis=[0, 100, 3_700_000])
    refused(path, r"from 0\.10 s to 3700\.00 s, past the limit")


@pytest.mark.parametrize(
    ("name", "value"),
    [("fps", value) for value in [0, -1, math.nan, math.inf, "2", None]]
    + [("size", value) for value in [0, -1, 22.4, 8193, (224, 0), (8, 8, 8)]],
)
def test_bad_arguments_are_named(tmp_path, refused, name, value):
    refused(tmp_path / "a.mp4", f"{name} is ", **{name: value})


def test_a_playlist_opens_no_connection(tmp_path, refused):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        path = tmp_path / "a.m3u8"
        path.write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n")
        refused(path, "cannot be opened")
        with pytest.raises(BlockingIOError):
            server.accept()


# Cost


def test_memory_does_not_grow_with_length(tmp_path):
    def peak(length):
        # Python sees only a frame's small wrapper, but a kept frame keeps that too.
        path = write(tmp_path / "a.mov", numbered(length), "mpeg4", matrix=(90,))
        tracemalloc.start()
        try:
            assert sum(1 for _ in iter_frames(path, fps=10, size=32)) == length
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    short = peak(50)
    assert peak(1000) < short + 20_000


def test_only_picked_frames_are_converted_and_once(tmp_path, monkeypatch):
    path = write(tmp_path / "a.mkv", numbered(4), millis=[0, 100, 200, 3000])
    converted = []
    convert = decoding.frame_to_rgb
    monkeypatch.setattr(
        decoding, "frame_to_rgb", lambda *a, **k: converted.append(a) or convert(*a, **k)
    )
    assert shown(path) == [0, 2, 2, 2, 2, 2, 3]
    assert len(converted) == 3


def test_reading_needs_no_jax():
    code = "import sys, sdm_jax.video.reading; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


# Real files

SAMPLES = {
    "-2uIa-XMJC0.5.3.mp4": (1, 272, 480),
    "asl_book.mkv": (8, 480, 640),
    "awesome movie.mov": (15, 480, 640),
    "bikes.mp4": (20, 272, 640),
    "bottle_detection.mp4": (80, 360, 640),
    "chaplin.mp4": (20, 360, 640),
    "cockatoo.mp4": (28, 720, 1280),
    "makeup.avi": (14, 240, 320),
    "movi_e_1.gif": (4, 256, 256),
    "no_duration.webm": (10, 720, 1280),
    "portrait_1080x1920.webm": (11, 1920, 1080),
    "realshort.mp4": (3, 240, 320),
    "rotated_0.mov": (1, 320, 568),
    "rotated_90.mov": (1, 568, 320),
    "ssv2_closing_a.webm": (9, 240, 427),
    "ssv2_closing_b.webm": (9, 240, 427),
    "ssv2_moving_away_a.webm": (10, 240, 427),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_real_videos_have_their_length_and_shape(samples, capfd, name):
    count, height, width = SAMPLES[name]
    shapes = [frame.shape for frame in iter_frames(samples / "videos" / name, size=None)]
    assert shapes == [(height, width, 3)] * count
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "fps", "turns"),
    [("rotated_0.mov", 30, 0), ("rotated_90.mov", 30, -1), ("makeup.avi", 25, 0)],
)
def test_real_videos_are_their_decoded_frames_in_order_and_upright(samples, name, fps, turns):
    path = samples / "videos" / name
    with av.open(str(path)) as container:
        decoded = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    assert np.array_equal(read_video(path, fps, None)[0], np.rot90(decoded, turns, axes=(1, 2)))


@pytest.mark.parametrize(("rate", "frames", "expected"), [(3, 40, 3), (30, 150, 6), (2, 1, 6)])
def test_the_slower_rate_repeats_no_frame(tmp_path, rate, frames, expected):
    path = write_frames(
        tmp_path / "a.mkv", [np.full((8, 8, 3), t, "u1") for t in range(frames)], rate
    )
    found = slower_rate(path, 6, None)
    shown = read_video(path, found, 8)[0][:, 0, 0, 0]
    assert found == pytest.approx(expected, rel=1e-3) and len(set(shown)) == len(shown)
    assert rate > 6 or len(shown) == frames


def test_a_few_frames_over_many_hours_are_refused_before_any_repeat(tmp_path):
    sparse = write(tmp_path / "a.mkv", numbered(5), millis=[3_000_000 * i for i in range(5)])
    with pytest.raises(UserError, match="a.mkv: has only 5 frames in 3.3 hours"):
        next(iter_frames(sparse))
    assert numbers(read_video(sparse, fps=1 / 3000)[0]) == [0, 1, 2, 3, 4]
