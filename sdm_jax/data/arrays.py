"""Reads features that users extracted themselves, as the backbone would have given them.

A .npy or safetensors file is read a frame at a time, and without pickle.

Axes: T frames, M any tokens, L tokens of a frame (any CLS and registers, then the patches), N
patches, H and W their grid, K saved blocks, B chosen blocks, D the backbone's width, and C = K
times D, plus any brightness samples.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import einops
import jax.numpy as jnp
import numpy as np
import safetensors

from sdm_jax.backbones.architectures import patch_grid
from sdm_jax.backbones.vit import ViT
from sdm_jax.errors import UNREADABLE, UserError, first_line, printable
from sdm_jax.video.sizes import Size

SUFFIXES = (".npy", ".safetensors")
_SAFETENSORS_FLOATS = ("F16", "BF16", "F32", "F64")  # Importing JAX teaches NumPy bfloat16.

Index = tuple[slice, ...]

ORDERS = (
    *("T L C", "T H W C", "T C H W"),
    *("T K L D", "T L K D", "T K H W D", "T K D H W"),
    *("K T L D", "K T H W D", "K T D H W"),
)

# The typical size of an array's tokens may be this many times above or below that of the checked
# arrays. The first holds where their tokens all had one size, and the second for raw outputs.
NORMALISED_RATIO, RAW_RATIO = 1.1, 3.0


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
    except (*UNREADABLE, safetensors.SafetensorError) as error:
        raise UserError(
            f"{name}: cannot be read as an array ({first_line(error)}). Save one array of "
            "numbers in it, with np.save or safetensors."
        ) from error


@dataclasses.dataclass(frozen=True)
class Layout:
    """An order of axes, with the size of each. The number of frames is free, and is None."""

    order: str
    sizes: tuple[int | None, ...]

    def __str__(self) -> str:
        return f"[{', '.join(str(size or 'T') for size in self.sizes)}]"

    def count_frames(self, array: ArrayFile) -> int:
        """Returns the array's number of frames, or raises a UserError if it has another layout."""
        if _without_time(self.order, array.shape) != self.sizes:
            raise UserError(
                f"{array.name}: has shape {list(array.shape)}, but the arrays that were checked "
                f"against their videos have {self}. Extract it as those were."
            )
        return array.shape[self.sizes.index(None)]

    def read(self, array: ArrayFile, frame: int) -> np.ndarray:
        """Reads a frame as float32 [L, C], or raises a UserError if any value is not finite."""
        values = array.take(self.sizes.index(None), frame)
        if not np.isfinite(values).all():
            raise UserError(
                f"{array.name}: frame {frame} holds NaN or infinity. Extract it again, in float32 "
                "or bfloat16 if float16 overflowed."
            )
        tokens = "L" if "L" in self.order else "H W"
        channels = "C" if "C" in self.order else "K D"
        return einops.rearrange(values, f"{self.order} -> (T {tokens}) ({channels})")


def possible_layouts(array: ArrayFile, vit: ViT, image_size: Size) -> list[Layout]:
    """Returns the layouts in which an array could hold the ViT's features of such images.

    Raises:
        UserError: If there is none. The message says which size is wrong.
    """
    rows, columns = patch_grid(image_size, vit)
    prefixes, grey = (0, vit.cls_token, vit.cls_token + vit.registers), vit.extra_channels
    lengths = sorted({rows * columns + x for x in prefixes})

    def fits(axis: str, size: int, extra: int) -> bool:
        blocks, rest = divmod(size - extra, vit.width)
        return dict(
            T=True,
            L=size in lengths,
            H=size == rows,
            W=size == columns,
            K=size >= len(vit.blocks),
            D=size == vit.width and not extra,
            C=blocks >= len(vit.blocks) and not rest,
        )[axis]

    def layouts(extra: int) -> list[Layout]:
        return [
            Layout(order, _without_time(order, array.shape))
            for order in ORDERS
            if len(axes := order.split()) == len(array.shape)
            and all(fits(axis, size, extra) for axis, size in zip(axes, array.shape, strict=True))
        ]

    if found := layouts(grey):
        return found
    if layouts(0):
        raise UserError(
            f"{array.name}: lacks the {grey} brightness samples of each patch that this model "
            "matches frames by (config.features.brightness). Give the videos themselves as "
            "config.data.videos, or train a model without matching, such as --config sdm."
        )
    raise UserError(
        f"{array.name}: has shape {list(array.shape)}, but the config needs [frames, "
        f"{' or '.join(map(str, lengths))} tokens, {vit.channels} channels]: {rows} x {columns} "
        f"patches at {image_size} pixels, with or without CLS and registers, from blocks "
        f"{list(vit.blocks)} of width {vit.width}. Save every patch token of a video in one file, "
        "and set config.features.backbone, blocks and image_size to what you extracted."
    )


def _without_time(order: str, shape: tuple[int, ...]) -> tuple[int | None, ...]:
    time = order.split().index("T")
    return tuple(None if axis == time else size for axis, size in enumerate(shape))


def split_blocks(tokens: np.ndarray, vit: ViT) -> tuple[np.ndarray, np.ndarray]:
    """Splits tokens [M, C] into their blocks [M, K, D] and their brightness samples, if any."""
    blocks, grey = np.split(tokens, [tokens.shape[1] - vit.extra_channels], axis=1)
    return blocks.reshape(len(tokens), -1, vit.width), grey


def normalise(blocks: np.ndarray) -> np.ndarray:
    """Applies the backbone's LayerNorm without weights along the last axis."""
    centred = blocks - blocks.mean(axis=-1, keepdims=True)
    return centred / np.sqrt(np.square(centred).mean(axis=-1, keepdims=True) + 1e-6)


@dataclasses.dataclass(frozen=True, eq=False)
class Conversion:
    """Picks the chosen blocks out of saved tokens, undoes any final norm, and normalises them."""

    vit: ViT
    layout: Layout
    patches: int
    blocks: np.ndarray  # int [B], the place of each chosen block among the saved ones
    gain: np.ndarray  # float32 [B, D]; with `offset`, it undoes the final norm's weights
    offset: np.ndarray  # float32 [B, D]
    sizes: np.ndarray | None = None  # float [2, B], the least and most that a token's size may be

    def __call__(self, tokens: np.ndarray) -> np.ndarray:
        """Converts saved tokens [M, C] to the backbone's features, float32 [M, C]."""
        blocks, grey = self._unweighted(tokens)
        return np.hstack([normalise(blocks).reshape(len(tokens), -1), grey])

    def expecting(self, checked: np.ndarray) -> "Conversion":
        """Returns a conversion that refuses tokens of quite another size than these, [M, C]."""
        sizes = self._unweighted(checked)[0].std(axis=-1)
        low, typical, high = np.quantile(sizes, [0.05, 0.5, 0.95], axis=0)
        are_even = (high < NORMALISED_RATIO * low) & (abs(typical - 1) < NORMALISED_RATIO - 1)
        ratio = np.where(are_even, NORMALISED_RATIO, RAW_RATIO)
        return dataclasses.replace(self, sizes=np.stack([typical / ratio, typical * ratio]))

    def read(self, array: ArrayFile, frame: int) -> tuple[np.ndarray, np.ndarray]:
        """Reads a frame's patch features, float32 [N, C], and its CLS features, [C].

        The mean patch stands in for a CLS token that was not saved.
        """
        tokens = self.layout.read(array, frame)
        if self.sizes is not None:
            size = np.median(self._unweighted(tokens[-self.patches :])[0].std(axis=-1), axis=0)
            if not ((self.sizes[0] <= size) & (size <= self.sizes[1])).all():
                raise UserError(
                    f"{array.name}: the tokens of frame {frame} have another scale than those "
                    "that were checked against their videos, so they are padding, or come from "
                    "another backbone, block or norm. Extract it as those were."
                )
        features = self(tokens)
        patches = features[-self.patches :]
        return patches, features[0] if len(features) > self.patches else patches.mean(axis=0)

    def _unweighted(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        blocks, grey = split_blocks(tokens, self.vit)
        return blocks[:, self.blocks] * self.gain + self.offset, grey
