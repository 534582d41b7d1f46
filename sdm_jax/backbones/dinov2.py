"""Loads DINOv2, with or without registers, from its Hugging Face config and weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sdm_jax.backbones.vit import ViT
from sdm_jax.backbones.weights import Weights

MODEL_TYPES = ("dinov2", "dinov2_with_registers")
PREFIXES = ("dinov2.", "dinov2_with_registers.")


def architecture(config: Mapping[str, Any]) -> ViT:
    """Returns the ViT that a config.json describes, with all of its blocks."""
    if config["hidden_act"] != "gelu":
        raise ValueError(f"hidden_act is {config['hidden_act']!r}, not 'gelu'")
    with_registers = config["model_type"] == "dinov2_with_registers"
    mlp_width = int(config["hidden_size"] * config["mlp_ratio"])
    if config["use_swiglu_ffn"]:
        mlp_width = (mlp_width * 2 // 3 + 7) // 8 * 8
    return ViT(
        blocks=tuple(range(config["num_hidden_layers"])),
        width=config["hidden_size"],
        heads=config["num_attention_heads"],
        mlp_width=mlp_width,
        patch_size=config["patch_size"],
        grid=config["image_size"] // config["patch_size"],
        registers=config["num_register_tokens"] if with_registers else 0,
        antialias=with_registers,
        swiglu=config["use_swiglu_ffn"],
        norm_eps=config["layer_norm_eps"],
    )


def embeddings(vit: ViT, weights: Weights) -> dict[str, Any]:
    """Returns the parameters of the patch embedding, positions, CLS token and any registers."""
    positions = weights["embeddings.position_embeddings"][0]
    prefix = weights["embeddings.cls_token"][0] + positions[:1]
    if vit.registers:
        prefix = np.concatenate([prefix, weights["embeddings.register_tokens"][0]])
    return dict(
        prefix=prefix,
        positions=positions[1:].reshape(vit.grid, vit.grid, vit.width),
        patches=weights.patches("embeddings.patch_embeddings.projection"),
    )


def block(vit: ViT, weights: Weights, index: int) -> dict[str, Any]:
    """Returns the parameters of block `index`, with LayerScale folded into the linear layers."""
    layer = f"encoder.layer.{index}"
    mlp_in, mlp_out = ("weights_in", "weights_out") if vit.swiglu else ("fc1", "fc2")
    attention_scale, mlp_scale = (weights[f"{layer}.layer_scale{i}.lambda1"] for i in (1, 2))
    return dict(
        attention_norm=weights.norm(f"{layer}.norm1"),
        qkv=weights.dense(*(f"{layer}.attention.attention.{x}" for x in ("query", "key", "value"))),
        attention_out=weights.dense(f"{layer}.attention.output.dense", scale=attention_scale),
        mlp_norm=weights.norm(f"{layer}.norm2"),
        mlp_in=weights.dense(f"{layer}.mlp.{mlp_in}"),
        mlp_out=weights.dense(f"{layer}.mlp.{mlp_out}", scale=mlp_scale),
    )
