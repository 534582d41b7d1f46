"""Measures the peak memory of a call, for code that cannot report its needs in advance."""

import ctypes
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def host_growth(call: Callable[[], T]) -> tuple[T, int | None]:
    """Returns a call's result, and how many bytes resident memory rose by during the call.

    Without glibc, the second is None.
    """
    if platform.libc_ver()[0] != "glibc":
        return call(), None
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the high-water mark.
    before = _high_water()
    return call(), _high_water() - before


def cuda_growth(call: Callable[[], T]) -> tuple[T, int | None]:
    """Returns a call's result, and how many bytes PyTorch's GPU memory rose by during the call."""
    import torch

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return call(), torch.cuda.max_memory_allocated() - before


def _high_water() -> int:
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)
