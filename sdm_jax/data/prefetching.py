"""Decodes the next few videos in threads of their own, while a model works on the present one."""

import collections
import contextlib
import queue
import threading
from collections.abc import Generator, Iterable, Iterator
from typing import Any, Generic, TypeVar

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
    started: collections.deque[tuple[Key, _Reader[Item]]] = collections.deque()
    remaining = iter(videos)
    try:
        while True:
            while len(started) < ahead and (video := next(remaining, None)):
                started.append((video[0], _Reader(video[1])))
            if not started:
                return
            yield started[0][0], iter(started[0][1])
            started.popleft()[1].close()
    finally:
        for _, reader in started:
            reader.close()


class _Reader(Generic[Item]):
    """Reads an iterable in a thread, and stays at most FRAMES_AHEAD items ahead of its user."""

    def __init__(self, items: Iterable[Item]) -> None:
        # Each entry is (item, None), or else (None, the exception that ended the items).
        self._queue: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(FRAMES_AHEAD)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._fill, args=[items], daemon=True)
        self._thread.start()

    def __iter__(self) -> Iterator[Item]:
        while True:
            item, end = self._queue.get()
            if isinstance(end, StopIteration):
                return
            if end:
                raise end
            yield item

    def close(self) -> None:
        """Ends the thread. One that is inside a decoder when Python exits could crash it."""
        self._closed.set()
        with contextlib.suppress(queue.Empty):
            while True:  # This makes room for what the thread may be waiting to put.
                self._queue.get_nowait()
        self._thread.join()

    def _fill(self, items: Iterable[Item]) -> None:
        try:
            iterator = iter(items)
            while not self._closed.is_set():
                self._queue.put((next(iterator), None))
        except BaseException as end:
            self._queue.put((None, end))
