"""Finds the architecture of the backbone that a config asks for."""

import jax.numpy as jnp
from ml_collections import ConfigDict

from sdm_jax.backbones.architectures import KNOWN, with_blocks
from sdm_jax.backbones.brightness import with_brightness
from sdm_jax.backbones.vit import ViT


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
