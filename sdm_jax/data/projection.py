"""Reduces the channels to the top principal components of the standardised features.

Axes: M sampled patch tokens, C backbone channels, K components.
"""

import dataclasses
from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import scipy.linalg
import xxhash

from sdm_jax.errors import check_format, named_damage
from sdm_jax.files import as_path, read_tensors, write_atomically

FORMAT_VERSION = 1
PLACE_COMPONENTS = 24  # A projection for matching leaves out up to this many directions.
_CONSTANT = 1e-6  # A channel that varies less holds only rounding error, and is not scaled up.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Projection:
    """An affine map to fewer channels. It is a pytree, so a jitted function can take it."""

    mean: np.ndarray  # float32 [C]
    matrix: np.ndarray  # float32 [C, K]; it includes the standardisation and the overall factor

    def __call__(self, features: jax.Array | np.ndarray) -> jax.Array:
        """Projects features [..., C] to float32 [..., K]."""
        return jnp.matmul(features - self.mean, self.matrix, precision="highest")

    @property
    def digest(self) -> str:
        """A hash of the mean and the matrix."""
        return xxhash.xxh3_64_hexdigest(self.mean.tobytes() + self.matrix.tobytes())

    @classmethod
    def fit(cls, tokens: np.ndarray, components: int) -> Self:
        """Fits the top principal components of float32 [M, C] tokens.

        The outputs are not whitened, but are scaled so that their variances average 1.
        """
        count, channels = tokens.shape
        mean = tokens.mean(axis=0, dtype=np.float64).astype(np.float32)
        standard = tokens - mean
        std = np.sqrt(np.einsum("mc,mc->c", standard, standard, dtype=np.float64) / count)
        gain = (std > _CONSTANT) / np.maximum(std, _CONSTANT)
        standard *= gain.astype(np.float32)
        variances, vectors = scipy.linalg.eigh(
            standard.T @ standard / count, subset_by_index=(channels - components, channels - 1)
        )
        vectors = vectors[:, ::-1]
        # LAPACK's choice of sign differs between builds.
        signs = np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(components)])
        matrix = gain[:, None] * vectors * signs / np.sqrt(variances.mean())
        return cls(mean, np.ascontiguousarray(matrix, np.float32))

    @classmethod
    def for_matching(
        cls, tokens: np.ndarray, means: np.ndarray, components: int, kept: int
    ) -> Self:
        """Fits a projection like `fit`, for features that are matched between frames.

        It leaves out the directions along which the mean features of the N patch positions differ
        most. They hold the position embedding, by which a patch would match its own position.

        Args:
            tokens: The sampled patch tokens, float32 [M, C].
            means: The mean features at each patch position, [N, C].
            components: The number of output channels, including those that are kept.
            kept: The number of channels at the end that pass through unchanged.
        """
        tokens, means = tokens[:, :-kept], means[:, :-kept]
        count = min(PLACE_COMPONENTS, len(means) - 1, tokens.shape[1] + kept - components)
        positional = np.linalg.svd(means - means.mean(axis=0), full_matrices=False)[2][:count]
        complement = np.eye(tokens.shape[1], dtype=np.float32) - positional.T @ positional
        inner = cls.fit(tokens @ complement, components - kept)
        matrix = scipy.linalg.block_diag(complement @ inner.matrix, np.eye(kept))
        mean = np.pad(tokens.mean(axis=0, dtype=np.float64), (0, kept))
        return cls(mean.astype(np.float32), matrix.astype(np.float32))

    def save(self, path: str | Path) -> None:
        """Writes one safetensors file."""
        metadata = dict(projection_format=str(FORMAT_VERSION))
        write_atomically(as_path(path), safetensors.numpy.save(dataclasses.asdict(self), metadata))

    @classmethod
    def restore(cls, path: str | Path) -> Self:
        """Reads a file written by `save`."""
        damaged = (
            f"{path}: the projection is missing or damaged. Copy it again from the feature store "
            "or from a model that was trained on that store."
        )
        metadata, tensors = read_tensors(path, damaged)
        with named_damage(damaged):
            check_format(path, int(metadata["projection_format"]), FORMAT_VERSION)
            return cls(**tensors)
