"""What a config asks of each device: SDM's weights, and the loss of a batch. It reads no data."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from sdm_jax.backbones.architectures import map_shape
from sdm_jax.backbones.vit import ViT
from sdm_jax.data.batch import AnyBatch, Batch
from sdm_jax.sdm.loss import Objective
from sdm_jax.sdm.model import SDM, Params, init_params


@dataclasses.dataclass(frozen=True)
class Learner:
    """With the frames feed, `frozen` is the backbone's weights."""

    model: SDM
    objective: Objective
    vit: ViT
    pattern: tuple[int, ...] | None  # the labels that every part of a batch repeats, if any

    @classmethod
    def of(cls, config: ConfigDict, vit: ViT, labels: Sequence[int], mesh: Mesh) -> Self:
        """For batches whose slots repeat `labels`."""
        patches, channels = map_shape(config.features, vit)
        device, speed = mesh.devices.flat[0], config.speed
        model = SDM(channels, **config.model, remat=speed.remat, unroll=speed.unroll)
        model = model.clone(brightness=vit.brightness)
        if speed.flash_attention and not config.deterministic:
            # Some versions of JAX refuse its gradient at odd lengths. The backbone needs none.
            model = model.clone(flash=patches % 2 == 0 and _has_flash(device, model))
            vit = vit.clone(flash=_has_flash(device, vit))
        whole_runs = config.batch_size // mesh.size // speed.accumulate % len(labels) == 0
        return cls(model, Objective(**config.loss), vit, tuple(labels) if whole_runs else None)

    def init(self, key: jax.Array) -> Params:
        return init_params(self.model, key)

    def loss(self, params: Params, batch: AnyBatch, frozen: Any = None) -> jax.Array:
        features = _features(batch, self.vit, frozen, self.model.dtype)
        labels = jnp.asarray(batch.labels)
        return self.objective.loss(self.model, params, features, labels, self.pattern)

    def diagnose(self, params: Params, batch: AnyBatch, frozen: Any = None) -> dict[str, jax.Array]:
        """On a batch that XLA splits over the devices, which it cannot always do for cuDNN."""
        model, vit = self.model.clone(flash=False), self.vit.clone(flash=False)
        features = _features(batch, vit, frozen, model.dtype)
        return self.objective.diagnose(model, params, features, jnp.asarray(batch.labels))


def _features(batch: AnyBatch, vit: ViT, frozen: Any, dtype: DTypeLike) -> jax.Array:
    """[B, T, N, C]."""
    if isinstance(batch, Batch):
        return batch.features(dtype)
    clips, frames, *image = batch.frames.shape
    with jax.named_scope("backbone"):
        patches, _ = vit.bind({"params": frozen})(jnp.reshape(batch.frames, (-1, *image)))
        return patches.reshape(clips, frames, *patches.shape[1:]).astype(dtype)


def _has_flash(device: Any, module: SDM | ViT) -> bool:
    """cuDNN needs Ampere or later, 16 bits, and heads of a multiple of 8 channels up to 128."""
    return (
        device.device_kind.startswith(("NVIDIA", "Tesla"))
        and float(device.compute_capability) >= 8
        and jnp.dtype(module.dtype) == jnp.bfloat16
        and module.width // module.heads in range(8, 129, 8)
    )
