"""Loads MAE's encoder from its Hugging Face config and weights.

The config's `mask_ratio` belongs to pre-training. Here no patch is masked or shuffled.
"""

from collections.abc import Mapping
from typing import Any

from sdm_jax.backbones.vit import ViT
from sdm_jax.backbones.weights import Weights

MODEL_TYPES = ("vit_mae",)
PREFIXES = ("vit.",)  # The published checkpoints are from pre-training, and also hold a decoder.


def architecture(config: Mapping[str, Any]) -> ViT:
    """Returns the ViT that a config.json describes, with all of its blocks."""
    if config["hidden_act"] != "gelu":
        raise ValueError(f"hidden_act is {config['hidden_act']!r}, not 'gelu'")
    return ViT(
        blocks=tuple(range(config["num_hidden_layers"])),
        width=config["hidden_size"],
        heads=config["num_attention_heads"],
        mlp_width=config["intermediate_size"],
        patch_size=config["patch_size"],
        grid=config["image_size"] // config["patch_size"],
        norm_eps=config["layer_norm_eps"],
    )


def embeddings(vit: ViT, weights: Weights) -> dict[str, Any]:
    """Returns the parameters of the patch embedding, the positions and the CLS token."""
    positions = weights["embeddings.position_embeddings"][0]
    return dict(
        prefix=weights["embeddings.cls_token"][0] + positions[:1],
        positions=positions[1:].reshape(vit.grid, vit.grid, vit.width),
        patches=weights.patches("embeddings.patch_embeddings.projection"),
    )


def block(vit: ViT, weights: Weights, index: int) -> dict[str, Any]:
    """Returns the parameters of block `index`."""
    layer = f"encoder.layer.{index}"
    return dict(
        attention_norm=weights.norm(f"{layer}.layernorm_before"),
        qkv=weights.dense(*(f"{layer}.attention.attention.{x}" for x in ("query", "key", "value"))),
        attention_out=weights.dense(f"{layer}.attention.output.dense"),
        mlp_norm=weights.norm(f"{layer}.layernorm_after"),
        mlp_in=weights.dense(f"{layer}.intermediate.dense"),
        mlp_out=weights.dense(f"{layer}.output.dense"),
    )
