"""Opens the array in a .npy or safetensors file, without reading it whole and without pickle."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from tokenize import TokenError

import jax.numpy as jnp
import numpy as np
import safetensors

from sdm_jax.errors import UserError, first_line, printable

SUFFIXES = (".npy", ".safetensors")
_SAFETENSORS_FLOATS = ("F16", "BF16", "F32", "F64")  # Importing JAX teaches NumPy bfloat16.
# NumPy parses a header as a Python literal, and lets the parser's errors through.
_UNREADABLE = (OSError, EOFError, ValueError, SyntaxError, TokenError, safetensors.SafetensorError)

Index = tuple[slice, ...]


@dataclasses.dataclass(frozen=True)
class ArrayFile:
    """The features of one video, as they were saved."""

    name: str  # This is the file's path, as messages give it.
    shape: tuple[int, ...]
    _read: Callable[[Index], np.ndarray]

    def take(self, axis: int, index: int) -> np.ndarray:
        """Reads one position along an axis as float32, and keeps that axis with length 1."""
        where = [slice(0, size) for size in self.shape]
        where[axis] = slice(index, index + 1)
        with _readable(self.name), np.errstate(over="ignore"):
            return self._read(tuple(where)).astype(np.float32)


def open_array(path: Path) -> ArrayFile:
    """Opens a file of floating-point features, or raises a UserError that starts with its path."""
    name = printable(str(path))
    with _readable(name):
        is_npy = path.suffix.lower() == ".npy"
        array = _open_npy(path, name) if is_npy else _open_safetensors(path, name)
    if not math.prod(array.shape):
        raise UserError(f"{name}: is empty, with shape {list(array.shape)}. Extract it again.")
    return array


def _open_npy(path: Path, name: str) -> ArrayFile:
    array = np.lib.format.open_memmap(path, mode="r")  # It refuses arrays of Python objects.
    if array.dtype == np.dtype("V2"):  # This is how np.save writes bfloat16.
        array = array.view(jnp.bfloat16)
    elif array.dtype.kind != "f":
        raise _not_floats(name, str(array.dtype))
    return ArrayFile(name, array.shape, lambda where: np.asarray(array[where]))


def _open_safetensors(path: Path, name: str) -> ArrayFile:
    """Opens the largest tensor. Several of that shape are blocks, and become a new second axis."""
    file = safetensors.safe_open(path, framework="numpy")
    tensors = [file.get_slice(key) for key in sorted(file.keys())]
    shape = max((tuple(x.get_shape()) for x in tensors), key=math.prod, default=(0,))
    tensors = [x for x in tensors if tuple(x.get_shape()) == shape]
    for tensor in tensors:
        if tensor.get_dtype() not in _SAFETENSORS_FLOATS:
            raise _not_floats(name, tensor.get_dtype())
    if len(tensors) < 2 or not shape:
        return ArrayFile(name, shape, lambda where: tensors[0][where])

    def read(where: Index) -> np.ndarray:
        return np.stack([x[where[0], *where[2:]] for x in tensors[where[1]]], axis=1)

    return ArrayFile(name, (shape[0], len(tensors), *shape[1:]), read)


def _not_floats(name: str, dtype: str) -> UserError:
    return UserError(f"{name}: holds {dtype}. Save features as float16, bfloat16 or float32.")


@contextlib.contextmanager
def _readable(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except _UNREADABLE as error:
        raise UserError(
            f"{name}: cannot be read as an array ({first_line(error)}). Save one array of "
            "numbers in it, with np.save or safetensors."
        ) from error
