"""Loads SigLIP's image tower from its Hugging Face config and weights.

Its pooling head is left out.
"""

from collections.abc import Mapping
from typing import Any

from sdm_jax.backbones.vit import ViT
from sdm_jax.backbones.weights import Weights

MODEL_TYPES = ("siglip", "siglip_vision_model")
PREFIXES = ("vision_model.",)

# The published configs leave out whatever equals these defaults of the transformers library.
DEFAULTS: dict[str, Any] = dict(
    num_hidden_layers=12,
    hidden_size=768,
    num_attention_heads=12,
    intermediate_size=3072,
    patch_size=16,
    image_size=224,
    hidden_act="gelu_pytorch_tanh",
    layer_norm_eps=1e-6,
)


def architecture(config: Mapping[str, Any]) -> ViT:
    """Returns the ViT that a config.json describes, with all of its blocks."""
    tower = config["vision_config"] if config["model_type"] == "siglip" else config
    config = {**DEFAULTS, **tower}
    if config["hidden_act"] != "gelu_pytorch_tanh":
        raise ValueError(f"hidden_act is {config['hidden_act']!r}, not 'gelu_pytorch_tanh'")
    return ViT(
        blocks=tuple(range(config["num_hidden_layers"])),
        width=config["hidden_size"],
        heads=config["num_attention_heads"],
        mlp_width=config["intermediate_size"],
        patch_size=config["patch_size"],
        grid=config["image_size"] // config["patch_size"],
        norm_eps=config["layer_norm_eps"],
        pixel_mean=(0.5, 0.5, 0.5),
        pixel_std=(0.5, 0.5, 0.5),
        cls_token=False,
        tanh_gelu=True,
    )


def embeddings(vit: ViT, weights: Weights) -> dict[str, Any]:
    """Returns the parameters of the patch embedding and the positions. SigLIP has no CLS token."""
    positions = weights["embeddings.position_embedding.weight"]
    return dict(
        positions=positions.reshape(vit.grid, vit.grid, vit.width),
        patches=weights.patches("embeddings.patch_embedding"),
    )


def block(vit: ViT, weights: Weights, index: int) -> dict[str, Any]:
    """Returns the parameters of block `index`."""
    layer = f"encoder.layers.{index}"
    return dict(
        attention_norm=weights.norm(f"{layer}.layer_norm1"),
        qkv=weights.dense(*(f"{layer}.self_attn.{x}_proj" for x in "qkv")),
        attention_out=weights.dense(f"{layer}.self_attn.out_proj"),
        mlp_norm=weights.norm(f"{layer}.layer_norm2"),
        mlp_in=weights.dense(f"{layer}.mlp.fc1"),
        mlp_out=weights.dense(f"{layer}.mlp.fc2"),
    )
