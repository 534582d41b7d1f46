"""Writes small videos whose frames show their own numbers, and reads those back."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image

from sdm_jax.video.reading import read_video

NOISE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8)
B_FRAMES = {"x264-params": "bframes=3:b-adapt=0:keyint=10:scenecut=0"}


def numbered(count, start=0, height=48, width=64):
    """Frames that show their index in binary, as eight upright bars."""
    for index in range(start, start + count):
        bars = np.unpackbits(np.uint8(index % 256)).repeat(width // 8) * 255
        yield np.tile(bars[None, :, None], (height, 1, 3))


def numbers(frames):
    bar = frames.shape[2] // 8
    return np.packbits(frames[:, 8, bar // 2 :: bar, 0] > 127, axis=1)[:, 0].tolist()


def shown(path, fps=2.0):
    return numbers(read_video(path, fps, None)[0])


def write(path, frames, codec="libx264", *, millis=None, matrix=None, muxer=None, **settings):
    """Ten frames a second, unless `millis` gives their times. Settings go to the encoder."""
    frames = [
        av.VideoFrame.from_ndarray(f, format="rgb24") if isinstance(f, np.ndarray) else f
        for f in frames
    ]
    with av.open(str(path), "w", options=muxer) as container:
        stream = container.add_stream(codec, 10, width=frames[0].width, height=frames[0].height)
        stream.codec_context.thread_count = 1
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        if matrix:
            stream.set_display_rotation(*matrix)
        if millis:
            stream.codec_context.time_base = Fraction(1, 1000)
            for frame, time in zip(frames, millis, strict=True):
                frame.pts, frame.time_base = time, Fraction(1, 1000)
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))
    return path


def write_with_sound(path, codec=None, frames=(), **settings):
    """Sound in the first stream, and any frames in the second."""
    with av.open(str(path), "w") as container:
        audio = container.add_stream("aac", rate=8000, layout="mono")
        if codec:
            video = container.add_stream(codec, rate=10, width=64, height=48, **settings)
            for frame in frames:
                container.mux(video.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
            container.mux(video.encode())
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        sound.sample_rate = 8000
        container.mux(audio.encode(sound) + audio.encode())
    return path


def join(path, *parts):
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path


def packet_spans(path):
    with av.open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux() if packet.size]


def animate(path, frames, **settings):
    """Written by Pillow, at ten pictures a second where the format keeps time."""
    first, *rest = map(Image.fromarray, frames)
    first.save(path, save_all=True, append_images=rest, duration=100, **settings)
    return path


def write_tracks(path, *tracks):
    """Each track is its frames, their rate and its disposition."""
    with av.open(str(path), "w") as container:
        streams = [
            container.add_stream("mpeg4", rate, width=x[0].shape[1], height=x[0].shape[0])
            for x, rate, _ in tracks
        ]
        for stream, (*_, disposition) in zip(streams, tracks, strict=True):
            stream.disposition = disposition
        for stream, (frames, *_) in zip(streams, tracks, strict=True):
            for frame in [*(av.VideoFrame.from_ndarray(x, format="rgb24") for x in frames), None]:
                container.mux(stream.encode(frame))
    return path


def remux(source, path, bitstream_filter, **muxer):
    """The same packets, through one of FFmpeg's bitstream filters."""
    with av.open(str(source)) as old, av.open(str(path), "w", options=muxer) as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        context = av.BitStreamFilterContext(bitstream_filter, old.streams.video[0], stream)
        for packet in [*(x for x in old.demux() if x.size), None]:
            for filtered in context.filter(packet):
                filtered.stream = stream
                new.mux(filtered)
    return path
