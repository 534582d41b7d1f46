"""Converts Flax parameters to PyTorch's names and layout, and back."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import traverse_util

Tensors = dict[str, np.ndarray]


def to_torch(tree: Mapping[str, Any]) -> Tensors:
    """Flattens a tree of Flax parameters into arrays with PyTorch's names and layout."""
    return {
        _name(path): np.ascontiguousarray(_transposed(path, np.asarray(leaf)))
        for path, leaf in traverse_util.flatten_dict(dict(tree)).items()
    }


def from_torch(tensors: Tensors, shapes: Mapping[str, Any]) -> dict[str, Any]:
    """Rebuilds the tree that `shapes` describes from PyTorch's tensors, in float32.

    Raises:
        KeyError: If a tensor is missing.
        ValueError: If a tensor has the wrong shape, or has no place in the tree.
    """
    flat = {}
    for path, shape in traverse_util.flatten_dict(dict(shapes)).items():
        flat[path] = _transposed(path, tensors[_name(path)]).astype(np.float32, order="C")
        if flat[path].shape != shape.shape:
            raise ValueError(f"{_name(path)} has another shape")
    if len(flat) != len(tensors):
        raise ValueError("some tensors have no place")
    return traverse_util.unflatten_dict(flat)


def _name(path: tuple[str, ...]) -> str:
    leaf = "weight" if path[-1] in ("kernel", "scale") else path[-1]
    return re.sub(r"blocks?_?(\d+)", r"blocks.\1", ".".join([*path[:-1], leaf]))


def _transposed(path: tuple[str, ...], array: np.ndarray) -> np.ndarray:
    return array.T if path[-1] == "kernel" else array
