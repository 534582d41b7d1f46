"""Locks a folder in a bucket, which has no locks, with a file that its holder keeps changing."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from sdm_jax.errors import UserError

RENEW_SECONDS = 10.0


class _Holder:
    """Writes its own name into the file, followed by bytes that differ every time."""

    def __init__(self, path: Path) -> None:
        self.path, self.lost = path, False
        self._name, self._mutex = uuid.uuid4().bytes, threading.Lock()

    def claim(self) -> bytes:
        """Writes the file anew, and returns what it wrote."""
        self.path.write_bytes(content := self._name + uuid.uuid4().bytes)
        return content

    def if_held(self, action: Callable[[], object]) -> None:
        """Acts unless the file has become another's. A failure of the bucket decides nothing."""
        # A bucket's clients raise many kinds of error, and the run's own writes report an outage.
        with self._mutex, contextlib.suppress(Exception):
            # The file is absent if a run that took it over has ended since.
            self.lost = self.lost or not (_read(self.path) or b"").startswith(self._name)
            if not self.lost:
                action()

    def refuse_if_lost(self) -> None:
        if self.lost:
            raise UserError(
                f"{self.path.parent}: this run has lost its lease, so it stops and saves no more. "
                f"Another run has taken the folder over, or {self.path.name!r} was deleted. If "
                "no other is running, the same command resumes from the last checkpoint."
            )


_holders: list[_Holder] = []


@contextlib.contextmanager
def lease(path: Path) -> Iterator[None]:
    """Holds the lease at `path`, or raises BlockingIOError if a live process holds it.

    No clocks need to agree. A holder that is paused or cut off for long can lose it, which
    `confirm` finds out.
    """
    if (found := _read(path)) is not None:  # Its holder may have been killed.
        _refuse_change(path, found, 3 * RENEW_SECONDS)
    holder, done = _Holder(path), threading.Event()
    _refuse_change(path, holder.claim(), RENEW_SECONDS / 5)  # Of two at once, the later wins.

    def renew() -> None:
        while not done.wait(RENEW_SECONDS):
            holder.if_held(holder.claim)

    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    _holders.append(holder)
    try:
        yield
    finally:
        _holders.remove(holder)
        done.set()
        thread.join()
        holder.if_held(path.unlink)
    holder.refuse_if_lost()


def confirm(folder: Path) -> None:
    """Raises UserError if this process had a lease in `folder` and has lost it."""
    for holder in _holders:
        if holder.path.parent == folder:
            holder.if_held(lambda: None)
            holder.refuse_if_lost()


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def _refuse_change(path: Path, content: bytes, seconds: float) -> None:
    """Waits, and raises BlockingIOError if another process has written the file meanwhile."""
    time.sleep(seconds)
    if _read(path) not in (content, None):
        raise BlockingIOError(path)
