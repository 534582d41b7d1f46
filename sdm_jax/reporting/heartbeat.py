"""Shows that a stage with no steps to count is still running. It needs no library."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

EVERY = 20.0  # seconds

log = logging.getLogger(__name__)


@contextlib.contextmanager
def stage(doing: str) -> Iterator[None]:
    """Logs `doing`, such as "Compiling the step", and repeats it with the time until it ends."""
    start, ended = time.monotonic(), threading.Event()

    def repeat() -> None:
        while not ended.wait(EVERY):
            log.info("%s (%d s so far)", doing, time.monotonic() - start)

    log.info("%s", doing)
    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
