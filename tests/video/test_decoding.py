"""Recordings that state no rate, were cut or joined, or hold more than one track."""

from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pytest
from av.stream import Disposition

from sdm_jax.video import notices
from sdm_jax.video.reading import read_video
from tests.videos import (
    B_FRAMES,
    NOISE,
    animate,
    join,
    numbered,
    numbers,
    packet_spans,
    shown,
    write,
    write_tracks,
)

JPEG = dict(codec="mjpeg", pix_fmt="yuvj420p")
CONTAINERS = {
    "a.mp4": dict(muxer={"movflags": "faststart"}, max_b_frames=0),
    "fragments.mp4": dict(muxer={"movflags": "frag_every_frame+empty_moov"}, max_b_frames=0),
    "a.mov": dict(muxer={"movflags": "faststart"}, **JPEG),
    "a.avi": JPEG,
    "a.mkv": dict(max_b_frames=0),
    "live.webm": dict(codec="libvpx", muxer={"live": "1"}),
    "a.flv": dict(codec="flv"),
    "a.ts": dict(max_b_frames=0),
    "a.m2ts": dict(codec="libx265", options={"x265-params": "bframes=0:log-level=none"}),
    "a.ogv": dict(codec="libvpx", muxer={"page_duration": "1"}),
    "a.wmv": dict(codec="wmv2"),
    "a.mpg": dict(codec="mpeg2video", gop_size=1, qmax=3),
    "a.gif": dict(codec="gif", pix_fmt="rgb8"),
}


def noisy(count, start=0):
    """Numbered frames with noise below, so that each takes many bytes."""
    rng = np.random.default_rng(start)
    return [np.vstack([x, rng.permutation(NOISE)]) for x in numbered(count, start)]


def write_untimed_h264(path, count):
    """A raw stream whose header states no rate, as a Raspberry Pi writes it."""
    data = write(
        path, numbered(count), options={"x264-params": "bframes=0:scenecut=0"}
    ).read_bytes()
    start = data.index(b"\0\0\1\x67") + 4
    end = data.index(b"\0\0\0\1", start)
    bits = "".join(f"{x:08b}" for x in data[start:end].replace(b"\0\0\3", b"\0\0"))
    timing = bits.index(f"1{1:032b}{20:032b}")
    bits = (bits[:timing] + "0" + bits[timing + 66 :]).rstrip("0")
    bits += "0" * (-len(bits) % 8)
    path.write_bytes(data[:start] + int(bits, 2).to_bytes(len(bits) // 8) + data[end:])
    return path


@pytest.mark.parametrize("name", ["a.h264", "a.mjpeg", "a.tif"])
def test_a_stream_without_a_rate_takes_the_given_one_or_says_what_it_assumes(
    tmp_path, caplog, name
):
    path = tmp_path / name
    if name == "a.h264":
        write_untimed_h264(path, 200)
    else:
        animate(path, numbered(200)) if name == "a.tif" else write(path, numbered(200), **JPEG)
    assert numbers(read_video(path, size=None, source_fps=30)[0]) == list(range(0, 200, 15))
    assert not caplog.messages
    assert shown(path, fps=1) == list(range(0, 200, 25))
    (notice,) = caplog.messages
    assert notice.startswith(f"{path}: states no frame rate, so 25 frames a second")


@pytest.mark.parametrize(
    ("name", "codec"), [("a.h264", "libx264"), ("a.hevc", "libx265"), ("a.m2v", "mpeg2video")]
)
def test_a_raw_stream_that_states_its_rate_keeps_it(tmp_path, caplog, name, codec):
    path = write(tmp_path / name, numbered(250), codec)
    assert numbers(read_video(path, size=None, source_fps=30)[0]) == list(range(0, 250, 5))
    assert not caplog.messages


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_cut_recording_is_a_shorter_video_with_one_notice(tmp_path, caplog, name):
    path = write(tmp_path / name, noisy(40), **CONTAINERS[name])
    assert shown(path, fps=10) == list(range(40)) and not caplog.messages
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3 + 1])
    kept = shown(path, fps=10)
    assert 10 < len(kept) < 35 and kept[:-1] == list(range(len(kept) - 1))
    (notice,) = caplog.messages
    assert notice.startswith(f"{path}: is cut short or damaged after")


def test_raw_mjpeg_that_stops_inside_a_frame_gets_a_notice(tmp_path, caplog):
    path = write(tmp_path / "a.mjpeg", noisy(10), **JPEG)
    path.write_bytes(path.read_bytes()[:-100])
    assert numbers(read_video(path, 5, None, source_fps=10)[0]) == [0, 2, 4, 6, 8]
    (notice,) = caplog.messages
    assert "is cut short" in notice


def test_damage_holds_the_frame_before_it_and_keeps_the_rest(tmp_path, caplog):
    path = write(tmp_path / "a.mkv", noisy(40), gop_size=1)
    data, spans = bytearray(path.read_bytes()), packet_spans(path)
    for position, size in spans[25:29]:
        data[position + size // 2 : position + size // 2 + 50] = bytes(50)
    path.write_bytes(data)
    assert shown(path) == [0, 5, 10, 15, 20, 24, 30, 35]
    (notice,) = caplog.messages
    assert "damaged after 2.50 s" in notice


@pytest.mark.parametrize("name", [x for x in CONTAINERS if x != "a.gif"])
def test_joined_files_play_one_after_the_other(tmp_path, caplog, name):
    parts = [write(tmp_path / f"{i}{name}", noisy(20, i), **CONTAINERS[name]) for i in (0, 20, 40)]
    assert shown(join(tmp_path / name, *parts), fps=10) == list(range(60))
    assert len(caplog.messages) == 1


@pytest.mark.parametrize("first", [20, 400])
@pytest.mark.parametrize(
    ("start", "settings"),
    [
        (600_000, {}),
        (1_200, {}),
        (0, dict(muxer={"mpegts_start_pid": "0x200"})),
        (0, dict(muxer={"mpegts_start_pid": "0x200", "mpegts_service_id": "2"}, codec="mpeg4")),
    ],
)
def test_a_sequel_on_another_clock_or_pid_follows_at_once(tmp_path, caplog, first, start, settings):
    parts = [write(tmp_path / "a.ts", numbered(first), options=B_FRAMES)]
    millis = [start + 100 * i for i in range(20)]
    parts.append(write(tmp_path / "b.ts", numbered(20, first), millis=millis, **settings))
    assert shown(join(tmp_path / "c.ts", *parts), fps=10) == [i % 256 for i in range(first + 20)]
    (notice,) = caplog.messages
    assert f"changes at {first / 10:.2f} s" in notice


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi"])
@pytest.mark.parametrize(
    "other", [(1, 10, 128), (4, 1, 32), (31, 10, 32)], ids=["cover", "thumbnails", "preview"]
)
def test_the_film_is_chosen_over_the_tracks_before_it(tmp_path, caplog, name, other):
    count, rate, width = other
    tracks = [(list(numbered(count, 200, width=width)), rate), (list(numbered(31)), 10)]
    path = write_tracks(tmp_path / name, *((*x, Disposition.default) for x in tracks))
    assert shown(path) == list(range(0, 31, 5)) and not caplog.messages


def test_the_default_track_is_chosen_over_a_larger_one(tmp_path):
    larger = (list(numbered(11, 100, width=128)), 10, Disposition(0))
    path = write_tracks(tmp_path / "a.mkv", larger, (list(numbered(11)), 10, Disposition.default))
    assert shown(path) == [0, 5, 10]


@pytest.mark.parametrize("name", ["a.webp", "a.avif"])
def test_animated_images_are_picked_from_by_time(tmp_path, name):
    assert shown(animate(tmp_path / name, numbered(21))) == [0, 5, 10, 15, 20]


@pytest.mark.parametrize("name", ["a.webp", "a.avif", "a.tif", "a.apng"])
def test_a_cut_animation_keeps_its_first_pictures(tmp_path, caplog, name):
    path = animate(tmp_path / name, noisy(12))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    kept = numbers(read_video(path, 10, None, source_fps=10)[0])
    assert 3 < len(kept) < 12 and kept == list(range(len(kept)))
    assert len(caplog.messages) == 1


def test_an_empty_packet_repeats_the_frame(tmp_path, caplog):
    with av.open(str(path := tmp_path / "a.nut"), "w") as container:
        stream = container.add_stream("ffv1", 10, width=64, height=48)
        for frame in numbered(2):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        for pts in range(2, 11):
            packet = av.Packet()
            packet.stream, packet.time_base = stream, Fraction(1, 10)
            packet.pts = packet.dts = pts
            container.mux(packet)
    assert shown(path) == [0, 1, 1] and not caplog.messages


@pytest.mark.parametrize(
    ("name", "shape", "count"),
    [
        ("no_rate.h264", (120, 64, 96), 0),
        ("cut.ts", (6, 64, 96), 1),
        ("repeats.ogv", (8, 64, 96), 0),
        ("sei_rotation.mp4", (8, 96, 64), 0),
        ("joined_later_clock.ts", (8, 64, 96), 1),
        ("joined_new_pid.ts", (8, 64, 96), 1),
        ("animated.avif", (8, 64, 96), 0),
        ("clean_aperture.mp4", (8, 32, 96), 0),
    ],
)
def test_files_from_other_writers(samples, caplog, name, shape, count):
    if not (path := samples.with_name("inputs") / name).exists():
        pytest.skip("the sample file is absent")
    assert read_video(path, size=None, source_fps=30)[0].shape[:3] == shape
    assert len(caplog.messages) == count


def test_a_first_look_in_one_thread_hides_no_notice_from_another(tmp_path, caplog):
    path = write(tmp_path / "a.mjpeg", numbered(3), **JPEG)
    with notices.silenced(), ThreadPoolExecutor() as pool:
        read_video(path)
        assert not caplog.messages
        pool.submit(read_video, path).result()
    assert len(caplog.messages) == 1
