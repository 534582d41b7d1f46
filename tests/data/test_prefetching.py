import itertools
import threading

import pytest

from sdm_jax.data.prefetching import FRAMES_AHEAD, VIDEOS_AHEAD, prefetched


def test_frames_come_in_order_and_an_error_comes_in_its_place():
    def broken():
        yield 1
        raise KeyError("cut")

    videos = prefetched([("a", range(100)), ("b", []), ("c", broken()), ("d", [None])])
    assert [(key, list(x)) for key, x in itertools.islice(videos, 2)] == [
        ("a", list(range(100))),
        ("b", []),
    ]
    _, frames = next(videos)
    assert next(frames) == 1
    with pytest.raises(KeyError, match="cut"):
        next(frames)
    assert [(key, list(x)) for key, x in videos] == [("d", [None])]


def test_endless_videos_are_read_only_a_little_ahead_and_leave_no_thread():
    before, counters = set(threading.enumerate()), []

    def endless():
        while True:
            counters.append(itertools.count())
            yield None, counters[-1]

    videos = prefetched(endless())
    assert next(next(videos)[1]) == 0
    videos.close()
    assert len(counters) == VIDEOS_AHEAD and max(map(next, counters)) <= FRAMES_AHEAD + 2
    assert set(threading.enumerate()) <= before
