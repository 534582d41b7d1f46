"""Converts the tensors of a PyTorch model to float32 Flax parameters."""

from collections.abc import Sequence
from typing import Any

import einops
import numpy as np

Layer = dict[str, np.ndarray]


class Weights:
    """Reads tensors from an open safetensors file on demand.

    Parts that nobody asks for, such as a decoder or a text tower, are never read.
    """

    def __init__(self, file: Any, prefixes: Sequence[str]) -> None:
        """Indexes the file's tensors by their names within the ViT.

        Args:
            file: An open safetensors file.
            prefixes: What a larger model, such as a classifier, puts before the ViT's names.
        """
        self._file, self._keys = file, {}
        for key in file.keys():  # noqa: SIM118 (not a dict)
            name = key
            for prefix in prefixes:
                name = name.removeprefix(prefix)
            self._keys[name] = key

    def __getitem__(self, name: str) -> np.ndarray:
        return np.asarray(self._file.get_tensor(self._keys[name]), np.float32)

    def norm(self, name: str) -> Layer:
        """Returns the parameters of a LayerNorm."""
        return dict(scale=self[f"{name}.weight"], bias=self[f"{name}.bias"])

    def dense(self, *names: str, scale: np.ndarray | float = 1.0) -> Layer:
        """Returns the named linear layers as one, with their outputs side by side.

        `scale` multiplies the outputs, which folds a frozen LayerScale into the layer before it.
        """
        kernels = [self[f"{name}.weight"] for name in names]
        biases = [
            self[f"{name}.bias"] if f"{name}.bias" in self._keys else np.zeros_like(kernel[:, 0])
            for name, kernel in zip(names, kernels, strict=True)
        ]
        return dict(kernel=np.concatenate(kernels).T * scale, bias=np.concatenate(biases) * scale)

    def patches(self, name: str) -> Layer:
        """Returns the convolution that embeds patches, as a linear layer."""
        kernel = einops.rearrange(self[f"{name}.weight"], "d c y x -> (y x c) d")
        return dict(kernel=kernel, bias=self[f"{name}.bias"])
