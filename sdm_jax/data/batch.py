"""A batch of clips reaches the device as int8 features, or as frames for the step to encode.

Axes: B clips, T frames, N patches, C channels, H and W pixels.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sdm_jax.video.sizes import Size, height_and_width


class Batch(NamedTuple):
    """A batch of clips, held as quantised backbone features."""

    codes: jax.Array | np.ndarray  # int8 [B, T, N, C]
    scales: jax.Array | np.ndarray  # float32 [B, T, C]
    labels: jax.Array | np.ndarray  # int32 [B], values of Label

    def features(self, dtype: DTypeLike) -> jax.Array:
        """Returns the dequantised features, [B, T, N, C]."""
        with jax.named_scope("dequantise"):
            return jnp.multiply(self.codes, self.scales[:, :, None]).astype(dtype)


class FrameBatch(NamedTuple):
    """A batch of clips, held as RGB frames."""

    frames: jax.Array | np.ndarray  # uint8 [B, T, H, W, 3]
    labels: jax.Array | np.ndarray


AnyBatch = Batch | FrameBatch


def feature_fields(patches: int, channels: int) -> list[jax.ShapeDtypeStruct]:
    """Returns the shapes and dtypes of one frame of a `Batch`: its codes and its scales."""
    codes = jax.ShapeDtypeStruct((patches, channels), np.int8)
    return [codes, jax.ShapeDtypeStruct((channels,), np.float32)]


def frame_fields(size: Size) -> list[jax.ShapeDtypeStruct]:
    """Returns the shape and dtype of one frame of a `FrameBatch`."""
    return [jax.ShapeDtypeStruct((*height_and_width(size), 3), np.uint8)]


def count_bytes(arrays: Any) -> int:
    """Returns the total size in bytes of a pytree of arrays or of `jax.ShapeDtypeStruct`s."""
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def quantise(features: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Quantises features [..., N, C] to int8 codes [..., N, C] and float32 scales [..., C].

    `codes * scales[..., None, :]` is within half a scale of the features.
    """
    features = features.astype(jnp.float32)
    scales = jnp.abs(features).max(axis=-2) / 127
    codes = jnp.round(features / jnp.where(scales > 0, scales, 1)[..., None, :])
    return codes.astype(jnp.int8), scales
