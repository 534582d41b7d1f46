import functools
import hashlib
import socket
import sys
import time
from unittest import mock

import av
import jax
import numpy as np

from sdm_jax.config import load_config
from sdm_jax.data import prepare
from sdm_jax.data.sources import registry
from sdm_jax.training import sharding
from sdm_jax.training.metrics import read_metrics

# Goes before a command, which then runs as where PyTorch is not installed.
WITHOUT_TORCH = ["env", "SDM_TEST_ABSENT=torch"]
SDM = [*WITHOUT_TORCH, sys.executable, "-m", "sdm_jax.main"]
# For tests of what surrounds the model. This one has half the layers to trace, compile and save.
HALF_MODEL = {"model.joint": True}


def flags(overrides):
    return [f"--config.{key}={value}" for key, value in overrides.items()]


def on_one_device():
    """Makes the runs inside it train as they would on a host with one device."""
    one = functools.partial(sharding.make_mesh, among=jax.devices()[:1])
    return mock.patch.object(sharding, "make_mesh", one)


def write_video(path, frames, seed):
    """Drifting blocks of colour, at 2 fps and without loss."""
    blocks = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    image = blocks.repeat(4, axis=0).repeat(4, axis=1)
    return write_frames(path, [np.roll(image, 3 * t, axis=1) for t in range(frames)], rate=2)


def write_frames(path, frames, rate):
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width, _ = frames[0].shape
    # Or each file gets a random id, and with it another chance of being held out.
    options = dict(fflags="+bitexact")
    with av.open(str(path), "w", format="matroska", options=options) as container:
        stream = container.add_stream("ffv1", rate, width=width, height=height, pix_fmt="bgr0")
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return path


def write_videos(folder, lengths, first=0):
    for i, frames in enumerate(lengths, first):
        write_video(folder / f"{i:02d}.mkv", frames, seed=i)
    return folder


def own_videos(folder):
    """Overrides that train the smoke config on `folder/videos` alone."""
    paths = {"data.root": folder / "data", "data.videos": folder / "videos"}
    return {key: str(path) for key, path in paths.items()} | {"data.mix": "videos"}


def prepared(overrides):
    """The smoke config with these overrides, and its up-to-date store."""
    config = load_config("smoke", overrides)
    sources = registry.training_sources(config)
    return config, prepare.prepare(config, sources, prepare.open_backbone(config))


def snapshot(folder):
    """Every file's content, locks aside."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "lock")
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}


def figures(workdir):
    """The logged rows, less what depends on the clock."""
    clocks = ("clips_per_s", "data_wait")
    return [{k: v for k, v in row.items() if k not in clocks} for row in read_metrics(workdir)]


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def with_file_limit(size):
    """Goes before a command. No file of its can grow past `size` bytes, as on a full disk."""
    program = f"""
import os, resource, sys
resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))
os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # or it would be cut short, and kept
os.execvp(sys.argv[1], sys.argv[1:])
"""
    return [sys.executable, "-B", "-c", program]
