"""Builds Scr4tch's initial weights and the loss of a batch from a config. It reads no data."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from sdm_jax.scr4tch.augmentation import Augmentation
from sdm_jax.scr4tch.estimate import SHRINK, Estimate
from sdm_jax.scr4tch.loss import Draws, Objective, Terms
from sdm_jax.scr4tch.model import Network, Params, Scr4tch, init_params
from sdm_jax.scr4tch.parts import Parts
from sdm_jax.scr4tch.rasteriser import Rasteriser
from sdm_jax.scr4tch.schedule import Phase


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """A batch of B clips. Training sees nothing of its data but the frames."""

    frames: Any  # uint8 [B, N, H, W, 3]
    keys: Any  # uint32 [B, 2], from which each clip's random choices come
    progress: Any  # float32 [B], the fraction of the stage that is done
    phase: Phase = dataclasses.field(metadata=dict(static=True))
    estimates: Estimate | None = None  # [B], which matching has made from the frames


@dataclasses.dataclass(frozen=True)
class Learner:
    """A model and its objective, as the `init` and the `loss` that the training step calls."""

    model: Scr4tch
    objective: Objective

    @classmethod
    def of(cls, config: Any) -> Self:
        size = config.features.image_size // (SHRINK if config.model.matching else 1)
        objective = Objective(
            Parts(**config.parts),
            Augmentation(**config.augment),
            Rasteriser(size, size, **config.rasteriser),
            **config.loss,
        )
        return cls(Scr4tch(size, **config.model, remat=config.speed.remat), objective)

    def init(self, key: jax.Array) -> Params:
        return init_params(self.model, key)

    def loss(self, params: Params, batch: Batch) -> tuple[jax.Array, Terms]:
        """Returns the loss and its terms, averaged over the batch."""
        return jax.tree.map(jnp.mean, self.losses(params, batch))

    def losses(self, params: Params, batch: Batch) -> tuple[jax.Array, Terms]:
        """Returns each clip's loss and its terms, all of shape [B]."""
        net, nested = Network(self.model, params), self.objective.parts.nested_dropout

        def clip_loss(
            frames: jax.Array, key: jax.Array, progress: jax.Array, estimate: Estimate | None
        ) -> Any:
            key = jax.random.wrap_key_data(key, impl="threefry2x32")
            draws = Draws.of(key, self.model, len(frames), nested)
            images = estimate.images if estimate else frames / 255
            return self.objective(net, images, draws, batch.phase, progress, estimate)

        return jax.vmap(clip_loss)(batch.frames, batch.keys, batch.progress, batch.estimates)
