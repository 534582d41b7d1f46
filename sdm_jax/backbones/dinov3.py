"""Loads DINOv3's ViTs from their Hugging Face config and weights.

They use RoPE in place of a table of positions.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sdm_jax.backbones.vit import ViT
from sdm_jax.backbones.weights import Weights

MODEL_TYPES = ("dinov3_vit",)
PREFIXES = ("model.",)


def architecture(config: Mapping[str, Any]) -> ViT:
    """Returns the ViT that a config.json describes, with all of its blocks."""
    activation = "silu" if config["use_gated_mlp"] else "gelu"
    if config["hidden_act"] != activation:
        raise ValueError(f"hidden_act is {config['hidden_act']!r}, not {activation!r}")
    return ViT(
        blocks=tuple(range(config["num_hidden_layers"])),
        width=config["hidden_size"],
        heads=config["num_attention_heads"],
        mlp_width=config["intermediate_size"],
        patch_size=config["patch_size"],
        grid=0,
        registers=config["num_register_tokens"],
        swiglu=config["use_gated_mlp"],
        norm_eps=config["layer_norm_eps"],
        rope_base=float(config["rope_theta"]),
    )


def embeddings(vit: ViT, weights: Weights) -> dict[str, Any]:
    """Returns the parameters of the patch embedding, the CLS token and the registers."""
    tokens = weights["embeddings.cls_token"][0], weights["embeddings.register_tokens"][0]
    return dict(
        prefix=np.concatenate(tokens), patches=weights.patches("embeddings.patch_embeddings")
    )


def block(vit: ViT, weights: Weights, index: int) -> dict[str, Any]:
    """Returns the parameters of block `index`, with LayerScale folded into the linear layers."""
    layer = f"layer.{index}"
    mlp_in = ("gate_proj", "up_proj") if vit.swiglu else ("up_proj",)
    attention_scale, mlp_scale = (weights[f"{layer}.layer_scale{i}.lambda1"] for i in (1, 2))
    return dict(
        attention_norm=weights.norm(f"{layer}.norm1"),
        qkv=weights.dense(*(f"{layer}.attention.{x}_proj" for x in "qkv")),
        attention_out=weights.dense(f"{layer}.attention.o_proj", scale=attention_scale),
        mlp_norm=weights.norm(f"{layer}.norm2"),
        mlp_in=weights.dense(*(f"{layer}.mlp.{x}" for x in mlp_in)),
        mlp_out=weights.dense(f"{layer}.mlp.down_proj", scale=mlp_scale),
    )
