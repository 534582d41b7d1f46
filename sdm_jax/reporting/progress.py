"""Shows the progress of a job over videos: as a bar on a terminal, and as lines in a log."""

import logging
import sys
import time
from collections.abc import Collection, Iterator
from typing import Generic, TypeVar

from tqdm import tqdm

LOG_SECONDS = 15  # between the lines of a log

Item = TypeVar("Item")

log = logging.getLogger(__name__)


class Progress(Generic[Item]):
    """Counts the videos that are taken from it, and their frames, so one long video shows too."""

    def __init__(self, videos: Collection[Item], title: str) -> None:
        self._videos, self._title, self._taken, self._frames = videos, title, 0, 0
        self._bar = tqdm(None, title, len(videos), unit="video", miniters=0, disable=None)
        self._logged = time.monotonic()

    def __iter__(self) -> Iterator[Item]:
        for video in self._videos:
            self._taken += 1
            self._show(videos=1)
            yield video

    def add_frame(self) -> None:
        self._frames += 1
        self._show(videos=0)

    def close(self) -> None:
        self._bar.close()

    def _show(self, videos: int) -> None:
        if sys.stderr.isatty():
            self._bar.set_postfix_str(f"{self._frames:,} frames", refresh=False)
            self._bar.update(videos)
        elif time.monotonic() >= self._logged + LOG_SECONDS:
            self._logged = time.monotonic()
            counts = (self._taken, len(self._videos), self._frames)
            log.info("%s: video %d of %d, %d frames", self._title, *counts)
