"""SDM's training step with no data, for `sdm plan`, `bench` and `profile`."""

import copy
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from sdm_jax.backbones.architectures import KNOWN, map_shape, with_blocks
from sdm_jax.backbones.brightness import with_brightness
from sdm_jax.backbones.vit import ViT, param_shapes
from sdm_jax.data import feeds
from sdm_jax.data.batch import (
    AnyBatch,
    Batch,
    FrameBatch,
    count_bytes,
    feature_fields,
    frame_fields,
)
from sdm_jax.data.shares import planned_labels
from sdm_jax.sdm.learner import Learner
from sdm_jax.training.workload import Workload


class SdmWorkload(Workload):
    """SDM's training step on random batches, with the labels that the config's mix would give."""

    # These settings apply when operations are counted. They include float32 because a bfloat16
    # trace holds a gradient for the features, which is then dropped.
    PLAIN: ClassVar[dict[str, Any]] = {
        "speed.flash_attention": False,
        "speed.remat": False,
        "optimizer.name": "adamw",
        "model.dtype": "float32",
    }

    def __init__(self, config: ConfigDict, devices: Sequence[Any], vit: ViT | None = None) -> None:
        """Settles the feed of a copy of the config, by the data whose size the config gives."""
        config, feed = copy.deepcopy(config), config.data.feed
        self._vit = vit or architecture(config.features)
        if feed == feeds.AUTO:
            frame = feeds.frame_bytes(config, self._vit)
            feed, _ = feeds.choose_feed(config, [frame * feeds.planned_frames(config)[0]])
        feeds.set_feed(config, feed, devices[0].platform)
        super().__init__(config, devices, vit=self._vit)

    @functools.cached_property
    def labels(self) -> tuple[int, ...]:
        return planned_labels(self.config)

    @functools.cached_property
    def learner(self) -> Learner:
        vit = self._vit.clone(dtype=jnp.dtype(self.config.features.dtype))
        return Learner.of(self.config, vit, self.labels, self.mesh)

    @property
    def fields(self) -> Sequence[jax.ShapeDtypeStruct]:
        """The shapes and types of the arrays that hold one frame in a batch."""
        if self.config.data.feed == "frames":
            return frame_fields(self.config.features.image_size)
        return feature_fields(*map_shape(self.config.features, self.learner.vit))

    @property
    def feeds(self) -> dict[str, tuple[int, int]]:
        """For each possible feed, the bytes per frame that are read and that are stored."""
        features = feeds.frame_bytes(self.config, self._vit)
        images = count_bytes(frame_fields(self.config.features.image_size))
        pooled = 2 * 4 * self.learner.vit.channels  # The store also keeps two float32 vectors.
        return dict(features=(features, features + pooled), frames=(images, images))

    @property
    def backbone_flops(self) -> float:
        vit = self.learner.vit
        tokens = map_shape(self.config.features, vit)[0] + vit.cls_token + vit.registers
        widths = 4 * vit.width + (2 + vit.swiglu) * vit.mlp_width + 2 * tokens
        return 2 * (vit.blocks[-1] + 1) * tokens * vit.width * widths

    def streamed(self, name: str) -> Any:
        from sdm_jax.data.sources.registry import SOURCES  # It needs the data libraries.

        return SOURCES[name](self.config).streamed(self.config)

    @property
    def skips_unneeded_work(self) -> bool:
        return self.learner.pattern is not None

    def random_batch(self) -> AnyBatch:
        """Returns a random batch on the host, whose features have a variance near 1."""
        rng = np.random.default_rng(0)
        *arrays, _ = self.shapes[1]
        values = []
        for x in arrays:
            if x.dtype == np.float32:  # These scale random bytes, whose standard deviation is 74.
                values.append(np.full(x.shape, 1 / 74, x.dtype))
            else:
                values.append(np.frombuffer(bytearray(rng.bytes(x.size)), x.dtype).reshape(x.shape))
        labels = np.resize(np.array(self.labels, np.int32), self.config.batch_size)
        return self.shapes[1]._make([*values, labels])

    def inputs(self) -> tuple[Any, list[Any]]:
        clips, frames = self.config.batch_size, self.config.data.frames
        arrays = [x.update(shape=(clips, frames, *x.shape)) for x in self.fields]
        arrays.append(jax.ShapeDtypeStruct((clips,), np.int32))
        if self.config.data.feed == "frames":
            weights = param_shapes(self.learner.vit.clone(flash=False))
            return FrameBatch._make(arrays), [jax.eval_shape(self.learner.frozen, weights)]
        return Batch._make(arrays), []


def architecture(features: ConfigDict) -> ViT:
    """Returns the ViT that `config.features` describes.

    The weights are loaded only if the backbone's name is not in `KNOWN`.
    """
    name = features.backbone
    if name in KNOWN:
        vit = with_blocks(name, KNOWN[name], features.blocks)
    else:
        from sdm_jax.backbones.loading import load_backbone

        vit = load_backbone(name, features.blocks).vit
    vit = with_brightness(vit, features.get("brightness", 0))
    return vit if features.dtype == "auto" else vit.clone(dtype=jnp.dtype(features.dtype))


WORKLOAD = SdmWorkload
