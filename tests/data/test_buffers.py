import jax
import numpy as np

from sdm_jax.data.pipeline import Buffers

FLOAT = np.dtype(np.float32)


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
