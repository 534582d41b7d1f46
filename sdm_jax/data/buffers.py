"""Reuses the memory of batches, since allocating fresh pages costs more than reading into them."""

import collections
import math
import weakref

import numpy as np

ALIGNMENT = 64  # A CPU device takes an array that is aligned to this many bytes without a copy.


class Buffers:
    """A pool of aligned host memory."""

    def __init__(self) -> None:
        self._free: dict[int, list[np.ndarray]] = collections.defaultdict(list)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Allocates like `np.empty`. The memory is reused once no view or device needs it."""
        size = math.prod(shape) * dtype.itemsize
        try:
            block = self._free[size].pop()
        except IndexError:
            block = np.empty(size + ALIGNMENT, np.uint8)
        offset = -block.ctypes.data % ALIGNMENT
        # Going through a memoryview makes every view keep `flat` alive, and not only `block`.
        flat = np.frombuffer(block.data, dtype, math.prod(shape), offset)
        weakref.finalize(flat, self._free[size].append, block)
        return flat.reshape(shape)
