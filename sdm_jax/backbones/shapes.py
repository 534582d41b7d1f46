"""The backbone that a config asks for, without its weights where its name is a known one."""

import jax.numpy as jnp
from ml_collections import ConfigDict

from sdm_jax.backbones.architectures import KNOWN, with_blocks, with_brightness
from sdm_jax.backbones.vit import ViT


def architecture(features: ConfigDict) -> ViT:
    name = features.backbone
    if name in KNOWN:
        vit = with_blocks(name, KNOWN[name], features.blocks)
    else:
        from sdm_jax.backbones.loading import load_backbone

        vit = load_backbone(name, features.blocks).vit
    return with_brightness(vit, features.get("brightness", 0)).clone(
        dtype=jnp.dtype(features.dtype)
    )
