"""Names files after the process that writes them, so that leftovers are found without locks."""

import contextlib
import os
import re
import socket
import time
import uuid
from pathlib import Path

import xxhash

SILENT_SECONDS = 24 * 3600  # This is far longer than a pause between writes, or a clock's error.


def new_name() -> str:
    """Returns a name that no other writer takes, in the form HOST-PID-RANDOM."""
    return f"{_host()}-{os.getpid()}-{uuid.uuid4().hex[:8]}"


def is_gone(name: str, last_write: float) -> bool:
    """Returns whether the process that wrote `name` has ended.

    A writer on another host counts as ended only once `last_write` is a day old.
    """
    if time.time() - last_write > SILENT_SECONDS:
        return True
    if local := re.fullmatch(rf"{_host()}-(\d+)-\w+", name):
        try:
            os.kill(int(local[1]), 0)  # Signal 0 only asks whether the process exists.
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return False


def _host() -> str:
    """Returns an id that is the same for processes that can see each other's process ids.

    The host name alone would not do, since containers may share one.
    """
    marks = [socket.gethostname()]
    with contextlib.suppress(OSError):  # Only Linux has these.
        marks.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        marks.append(str(Path("/proc/self/ns/pid").readlink()))
    return xxhash.xxh32_hexdigest(ascii(marks).encode())
