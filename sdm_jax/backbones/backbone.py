"""A frozen ViT with its weights, which maps frames to features.

Axes: T frames, H and W pixels, N patches, C channels.
"""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import xxhash
from flax import traverse_util

from sdm_jax.backbones.brightness import with_brightness
from sdm_jax.backbones.vit import ViT
from sdm_jax.errors import UserError, check_format
from sdm_jax.files import as_path, read_tensors, write_atomically
from sdm_jax.layers.transformer import has_flash

FORMAT_VERSION = 1
CHUNK = 8  # frames per compiled call
# These are recorded only when they differ from their defaults. A field that one family needs then
# does not change the digests of the others, which stores and runs depend on.
OPTIONAL_FIELDS = ("cls_token", "tanh_gelu", "rope_base")


@dataclasses.dataclass(frozen=True, eq=False)
class Backbone:
    """A frozen ViT with its weights. Get one from `load_backbone` or `Backbone.restore`."""

    name: str
    vit: ViT = dataclasses.field(repr=False)
    params: dict[str, Any] = dataclasses.field(repr=False)

    @property
    def blocks(self) -> tuple[int, ...]:
        return self.vit.blocks

    @property
    def patch_size(self) -> int:
        return self.vit.patch_size

    @property
    def channels(self) -> int:
        return self.vit.channels

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the architecture, blocks and weights, whatever name they were loaded by."""
        state = xxhash.xxh3_64(json.dumps(self.architecture, sort_keys=True).encode())
        for _, array in sorted(self._tensors().items()):
            state.update(array.data)
        return state.hexdigest()

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        """Computes the patch features of any number of frames.

        Args:
            frames: RGB frames, uint8 [T, H, W, 3]. H and W must be multiples of the patch size.

        Returns:
            The features, float32 [T, N, C], with the patches in row-major order.
        """
        frames = np.asarray(frames)
        self._check_frames(frames)
        count, height, width, _ = frames.shape
        patches = height * width // self.patch_size**2
        features = np.empty((count, patches, self.channels), np.float32)
        for start in range(0, count, CHUNK):
            chunk = frames[start : start + CHUNK]
            # A short chunk is padded, so that one compilation serves every T.
            padded = np.pad(chunk, [(0, CHUNK - len(chunk)), (0, 0), (0, 0), (0, 0)])
            result = np.asarray(_patch_features(self.vit, self.params, padded))
            features[start : start + CHUNK] = result[: len(chunk)]
        return features

    def apply(
        self, params: dict[str, Any], frames: jax.Array | np.ndarray
    ) -> tuple[jax.Array, jax.Array]:
        """Computes features as a pure function, which can be jitted together with later steps.

        In bfloat16 it uses cuDNN attention, if this host's first device has that.

        Args:
            params: The weights. Pass `self.params` through the jitted function's arguments, because
                weights that it closes over are copied into the compiled program.
            frames: RGB frames, uint8 [T, H, W, 3].

        Returns:
            The patch features [T, N, C] and the CLS features [T, C].
        """
        self._check_frames(frames)
        vit = self.vit.clone(flash=has_flash(jax.local_devices()[0], self.vit))
        return cast(tuple[jax.Array, jax.Array], vit.apply({"params": params}, frames))

    def with_dtype(self, dtype: str) -> Self:
        """Returns a backbone with the same weights, whose matmuls run in `dtype`."""
        return dataclasses.replace(self, vit=self.vit.clone(dtype=jnp.dtype(dtype)))

    def with_brightness(self, cells: int) -> Self:
        """Returns a backbone that appends `cells`² brightness samples to each patch's features."""
        return dataclasses.replace(self, vit=with_brightness(self.vit, cells))

    def save(self, path: str | Path) -> None:
        """Writes one safetensors file that `restore` reads with no network."""
        metadata = dict(
            backbone_format=str(FORMAT_VERSION),
            name=self.name,
            architecture=json.dumps(self.architecture),
        )
        write_atomically(as_path(path), safetensors.numpy.save(self._tensors(), metadata))

    @classmethod
    def restore(cls, path: str | Path) -> Self:
        """Reads a file written by `save`."""
        advice = "copy it again from where the model was trained or exported"
        if not as_path(path).is_file():
            raise UserError(f"{path}: the backbone file is missing; {advice}.")
        damaged = f"{path}: may not be read, or is cut short or damaged; {advice}."
        metadata, tensors = read_tensors(path, damaged)
        if "backbone_format" not in metadata:
            raise UserError(f"{path}: not a saved backbone; give a file written by Backbone.save.")
        check_format(path, int(metadata["backbone_format"]), FORMAT_VERSION)
        vit = vit_of(json.loads(metadata["architecture"]))
        params = traverse_util.unflatten_dict(tensors, sep="/")
        return cls(metadata["name"], vit, jax.device_put(params))

    @property
    def architecture(self) -> dict[str, Any]:
        """The ViT's fields, apart from Flax's own and those that each run may choose."""
        unused = [x for x in OPTIONAL_FIELDS if getattr(self.vit, x) == getattr(ViT, x)]
        left_out = ("parent", "name", "dtype", "flash", *unused)
        names = (field.name for field in dataclasses.fields(self.vit))
        return {x: getattr(self.vit, x) for x in names if x not in left_out}

    def _tensors(self) -> dict[str, np.ndarray]:
        flat = traverse_util.flatten_dict(self.params, sep="/")
        return {key: np.ascontiguousarray(value) for key, value in flat.items()}

    def _check_frames(self, frames: jax.Array | np.ndarray) -> None:
        if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[-1] != 3:
            raise UserError(
                f"{self.name}: the frames are {frames.dtype} {list(frames.shape)}; give uint8 RGB "
                "(0 to 255) of shape [T, H, W, 3], as read_video returns."
            )
        sides, size = frames.shape[1:3], self.patch_size
        height, width = (max(1, round(side / size)) * size for side in sides)
        if sides != (height, width):
            raise UserError(
                f"{self.name}: the frames are {sides[0]}x{sides[1]}, but both sides must be "
                f"multiples of the patch size, {size}; resize them, for example to "
                f"{height}x{width}."
            )


@functools.partial(jax.jit, static_argnums=0)
def _patch_features(vit: ViT, params: dict[str, Any], frames: jax.Array) -> jax.Array:
    return Backbone("", vit, params).apply(params, frames)[0]


def vit_of(architecture: dict[str, Any]) -> ViT:
    """Rebuilds a ViT from a `Backbone.architecture` that has been through JSON.

    JSON gives tuples back as lists, which are not hashable, so they are converted again.
    """
    fields: Any = {k: tuple(x) if isinstance(x, list) else x for k, x in architecture.items()}
    cells = fields.pop("brightness", 0)
    return with_brightness(ViT(**fields), cells)
