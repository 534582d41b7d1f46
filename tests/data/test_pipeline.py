import collections
import functools
import threading
from fractions import Fraction

import jax
import numpy as np
import pytest

from sdm_jax.data import mix, pipeline
from sdm_jax.data.pipeline import Buffers
from sdm_jax.errors import UserError
from sdm_jax.training import sharding
from tests.helpers import own_videos, prepared, write_videos

FLOAT = np.dtype(np.float32)


@pytest.fixture(scope="module")
def streams(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    write_videos(folder / "videos", [7, 8, 9, 10, 11, 2])
    _, store = prepared(own_videos(folder) | {"data.mix": "synthetic"})
    shares = {store.table(name): Fraction(1, 2) for name in ("synthetic", "videos")}
    return tuple(mix.make_streams(shares, (2, 1, 1), frames=3))


def order(streams, batch_size=8, seed=0, clips=640):
    return _order(streams, batch_size, seed, clips)


@functools.cache
def _order(streams, batch_size, seed, clips):
    """Grain takes milliseconds to find each place in a short shuffled list."""
    sampler = mix.Sampler(streams, batch_size, 3, seed)
    return [sampler.window(*divmod(i, batch_size)) for i in range(clips)]


def test_slots_follow_the_papers_pattern(streams):
    labels = [window.stream.table.labels[window.video] for window in order(streams)]
    assert labels == [0, 0, 1, 2, 2, 2, 2, 2] * 80
    assert mix.Sampler(streams, 16, 3, 0).labels == (0, 0, 1, 2, 2, 2, 2, 2)


@pytest.mark.parametrize("batch_size", [1, 5, 8])
def test_each_epoch_shows_each_training_video_once(streams, batch_size):
    drawn = collections.defaultdict(list)
    for window in order(streams, batch_size):
        drawn[window.stream].append(window.video)
    for stream in streams:
        count, videos = len(stream.training), drawn[stream]
        assert len(videos) == 640 * stream.share
        epochs = [videos[i : i + count] for i in range(0, len(videos) - count, count)]
        assert all(sorted(epoch) == stream.training.tolist() for epoch in epochs)
        assert len(set(map(tuple, epochs))) > 1
        assert not stream.table.held_out[videos].any()


def test_every_start_is_used(streams):
    own = streams[-1]
    found = {(video, start) for stream, video, start, _ in order(streams) if stream is own}
    assert found == {(v, s) for v in own.training for s in range(own.table.frames[v] - 2)}


def test_the_order_depends_on_the_seed_alone(streams):
    sampler = mix.Sampler(streams, 8, 3, seed=0)
    backwards = [sampler.window(*divmod(i, 8)) for i in reversed(range(640))]
    assert backwards[::-1] == order(streams)
    assert order(streams, clips=16) != order(streams, seed=1, clips=16)


def test_held_out_windows_neither_overlap_nor_follow_their_own_video(streams):
    own = streams[-1]
    windows = mix.held_out_windows(own, 3, limit=100)
    assert len(set(windows)) == (own.table.frames[own.held_out] // 3).sum()
    assert all(own.table.held_out[video] and start % 3 == 0 for _, video, start, _ in windows)
    assert windows[0].video != windows[1].video


def by_clip(devices):
    return sharding.by_clip(sharding.make_mesh(1, devices, among=jax.devices()[:devices]))


@pytest.mark.parametrize(("devices", "threads", "in_pieces"), [(1, 1, False), (2, 3, True)])
def test_each_slot_holds_its_own_clip(streams, monkeypatch, devices, threads, in_pieces):
    monkeypatch.setattr(pipeline, "is_cpu", lambda device: not in_pieces)
    monkeypatch.setattr(pipeline, "PIECE_BYTES", 5 * streams[0].table.store.frame_bytes)
    read, sizes = pipeline.read_batch, set()
    monkeypatch.setattr(pipeline, "read_batch", lambda x, *a: sizes.add(len(x)) or read(x, *a))
    sampler, steps = mix.Sampler(streams, 8, 3, seed=0), range(5, 9)
    batches = pipeline.stream_batches(sampler.window, steps, (8, 3), by_clip(devices), threads)
    for step, batch in zip(steps, batches, strict=True):
        assert batch.codes.sharding == by_clip(devices)
        for slot, row in enumerate(zip(*jax.device_get(batch), strict=True)):
            stream, video, start, _ = sampler.window(step, slot)
            codes, scales = (x[start : start + 3] for x in stream.table.read(video))
            np.testing.assert_equal(row, [codes, scales, stream.label])
    assert sizes == {2 if in_pieces else 8}


def test_a_clip_with_gaps_takes_every_third_frame(streams):
    own = streams[-1]
    video = own.table.frames.argmax()
    batch = pipeline.read_batch([mix.Window(own, video, start=1, gap=3)], 3)
    np.testing.assert_equal(batch.codes[0], own.table.read(video)[0][[1, 4, 7]])


def test_a_readers_error_arrives_whole_and_leaves_no_thread(streams):
    def window(step, slot):
        if step == 2:
            raise UserError("the cause")
        return order(streams, clips=2)[slot]

    before = set(threading.enumerate())
    with pytest.raises(UserError) as caught:
        list(pipeline.stream_batches(window, range(100), (2, 3), by_clip(1), threads=2))
    assert str(caught.value) == "the cause"
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()


def test_memory_comes_back_only_when_its_last_view_is_gone():
    buffers = Buffers()
    first = buffers.empty((4, 8), FLOAT)
    address, view = first.ctypes.data, first[1:][0]
    del first
    second = buffers.empty((4, 8), FLOAT)
    assert second.ctypes.data != address
    del view
    assert buffers.empty((4, 8), FLOAT).ctypes.data == address


def test_a_batch_on_a_device_is_never_overwritten():
    buffers, placed = Buffers(), []
    for i in range(20):
        array = buffers.empty((64, 64), FLOAT)
        array[:] = i
        placed = [*placed[-3:], (i, jax.device_put(array))]
        assert all((np.asarray(x) == value).all() for value, x in placed)
