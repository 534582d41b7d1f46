"""Decodes the next few videos in threads of their own, while a model works on the present one."""

import collections
import itertools
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, TypeVar

VIDEOS_AHEAD, FRAMES_AHEAD = 3, 32

Key = TypeVar("Key")
Item = TypeVar("Item")


def prefetched(
    videos: Iterable[tuple[Key, Iterable[Item]]], ahead: int = VIDEOS_AHEAD
) -> Generator[tuple[Key, Iterator[Item]]]:
    """Yields the same pairs of a key and its frames, in order, in bounded memory.

    Only the frames are read in other threads. An error among them is raised where it would have
    been. A video's frames are valid until the next video is asked for.
    """
    started: collections.deque[tuple[Key, Iterator[Item], Executor]] = collections.deque()
    remaining = iter(videos)
    try:
        while True:
            for key, frames in itertools.islice(remaining, ahead - len(started)):
                thread: Executor = ThreadPoolExecutor(1)
                started.append((key, _read_ahead(iter(frames), thread), thread))
            if not started:
                return
            yield started[0][:2]
            started.popleft()[2].shutdown(cancel_futures=True)
    finally:
        for *_, thread in started:  # One that is inside a decoder when Python exits could crash it.
            thread.shutdown(cancel_futures=True)


def _read_ahead(items: Iterator[Item], thread: Executor) -> Iterator[Item]:
    """Starts to read items in a thread, which stays at most FRAMES_AHEAD ahead of their user."""
    end = object()
    coming = collections.deque(thread.submit(next, items, end) for _ in range(FRAMES_AHEAD))

    def take() -> Any:
        coming.append(thread.submit(next, items, end))
        return coming.popleft().result()

    return itertools.takewhile(lambda x: x is not end, (take() for _ in itertools.count()))
