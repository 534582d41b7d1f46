"""The part of SDM's training that runs on each device: its weights and the loss of a batch.

This module reads no data.
"""

import contextlib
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
from sdm_jax.layers.transformer import has_flash
from sdm_jax.sdm.loss import FIRST_AND_LATER, Objective
from sdm_jax.sdm.model import SDM, Params, init_params
from sdm_jax.sdm.variants import Rewired, build_model

MAX_UNROLL = 8  # transitions in one iteration of a scan, unless the config says how many


@dataclasses.dataclass(frozen=True)
class Learner:
    """Initialises SDM's weights and computes its losses.

    The methods' `frozen` argument holds the backbone's weights, which only the frames feed needs.
    """

    model: SDM
    objective: Objective
    vit: ViT
    pattern: tuple[int, ...] | None  # Every microbatch repeats these labels, unless this is None.
    head_gain: float = 1.0  # It multiplies the variance of the head's random weights.

    @classmethod
    def of(cls, config: ConfigDict, vit: ViT, labels: Sequence[int], mesh: Mesh) -> Self:
        """Builds the learner that a config asks for, for batches whose slots repeat `labels`."""
        patches, _ = map_shape(config.features, vit)
        device, speed = mesh.devices.flat[0], config.speed
        # A GPU pauses between a loop's iterations, and copies each one's slice of the keys.
        unroll = speed.unroll or (MAX_UNROLL if device.platform == "gpu" else 1)
        model = build_model(config, vit, remat=speed.remat, unroll=unroll)
        if speed.flash_attention and not config.deterministic:
            # Some versions of JAX refuse the gradient of cuDNN attention at odd sequence lengths.
            # The backbone needs no gradient, so it can use cuDNN at any length.
            model = model.clone(flash=patches % 2 == 0 and has_flash(device, model))
            vit = vit.clone(flash=has_flash(device, vit))
        microbatch_size = config.batch_size // mesh.size // speed.accumulate
        pattern = tuple(labels) if microbatch_size % len(labels) == 0 else None
        return cls(model, Objective(**config.loss), vit, pattern, config.initialisation.head_gain)

    def init(self, key: jax.Array) -> Params:
        return init_params(self.model, key, self.head_gain)

    def frozen(self, backbone_params: Params) -> Params:
        """Returns the backbone's weights for the step, with its kernels rounded already."""
        return jax.tree.map_with_path(
            lambda at, x: x.astype(self.vit.dtype) if at[-1].key == "kernel" else x, backbone_params
        )

    def first_frames(self, batch: AnyBatch, frozen: Any = None) -> jax.Array:
        """Returns the float32 features [B, N, C] of each clip's first frame."""
        if isinstance(batch, Batch):
            return batch.features(jnp.float32)[:, 0]
        vit = self.vit.clone(flash=False).bind({"params": frozen})
        return vit(jnp.asarray(batch.frames)[:, 0])[0].astype(jnp.float32)

    def loss(self, params: Params, batch: AnyBatch, frozen: Any = None) -> jax.Array:
        features = _features(batch, self.vit, frozen, self.model.dtype)
        labels = jnp.asarray(batch.labels)
        with self._precision():
            return self.objective.loss(self.model, params, features, labels, self.pattern)

    def diagnose(
        self, params: Params, batch: AnyBatch, frozen: Any = None, tokens: bool = False
    ) -> dict[str, jax.Array]:
        """Returns each clip's loss and its baselines, as `Objective.diagnose` does.

        XLA splits this batch over the devices, which it cannot always do for cuDNN attention, so
        that is turned off here.
        """
        model, vit = self.model.clone(flash=False), self.vit.clone(flash=False)
        features = _features(batch, vit, frozen, model.dtype)
        labels = jnp.asarray(batch.labels)
        with self._precision():
            return self.objective.diagnose(model, params, features, labels, tokens)

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        """Keeps a TPU from rounding the products of fits and warps, which need all of float32."""
        exact = isinstance(self.model, Rewired) and (self.model.matching or self.model.warping)
        return jax.default_matmul_precision("highest") if exact else contextlib.nullcontext()


def _features(batch: AnyBatch, vit: ViT, frozen: Any, dtype: DTypeLike) -> jax.Array:
    """Returns a batch's features [B, T, N, C], running the backbone if the batch holds frames."""
    # They are made in the two parts that the loss reads, so XLA never makes the whole.
    if isinstance(batch, Batch):
        parts = [
            Batch(batch.codes[:, t], batch.scales[:, t], batch.labels) for t in FIRST_AND_LATER
        ]
        return jnp.hstack([part.features(dtype) for part in parts])
    with jax.named_scope("backbone"):
        pieces = [x for x, _ in vit.bind({"params": frozen}).pieces(jnp.asarray(batch.frames))]
        joined = [jnp.concatenate([x[:, t] for x in pieces], axis=-1) for t in FIRST_AND_LATER]
        return jnp.hstack([part.astype(dtype) for part in joined])
