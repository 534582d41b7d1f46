"""Maps each family of Hugging Face models onto our ViT: its config, and its PyTorch tensors."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

import einops
import numpy as np

from sdm_jax.backbones.vit import ViT

Layer = dict[str, np.ndarray]


class Family(abc.ABC):
    """Converts one family's tensors to float32 Flax parameters.

    Parts that nobody asks for, such as a decoder or a text tower, are never read.

    Args:
        file: An open safetensors file.
    """

    MODEL_TYPES: ClassVar[tuple[str, ...]]  # as config.json names them
    # A larger model, such as a classifier, puts one of these before the ViT's names.
    PREFIXES: ClassVar[tuple[str, ...]]

    def __init__(self, file: Any) -> None:
        self._file, self._keys = file, {}
        for key in file.keys():  # noqa: SIM118 (not a dict)
            name = key
            for prefix in self.PREFIXES:
                name = name.removeprefix(prefix)
            self._keys[name] = key

    @staticmethod
    @abc.abstractmethod
    def architecture(config: Mapping[str, Any]) -> ViT:
        """Returns the ViT that a config.json describes, with all of its blocks."""

    @abc.abstractmethod
    def embeddings(self, vit: ViT) -> dict[str, Any]:
        """Returns the parameters of the patch embedding, and any positions, CLS and registers."""

    @abc.abstractmethod
    def block(self, vit: ViT, index: int) -> dict[str, Any]:
        """Returns the parameters of one block, with any LayerScale folded into its layers."""

    def __getitem__(self, name: str) -> np.ndarray:
        return np.asarray(self._file.get_tensor(self._keys[name]), np.float32)

    def norm(self, name: str) -> Layer:
        """Returns the parameters of a LayerNorm."""
        return dict(scale=self[f"{name}.weight"], bias=self[f"{name}.bias"])

    def dense(self, *names: str, scale: np.ndarray | float = 1.0) -> Layer:
        """Returns the named linear layers as one, with their outputs side by side.

        `scale` multiplies the outputs, which folds a frozen LayerScale into the layer before it.
        """
        kernels = [self[f"{name}.weight"] for name in names]
        biases = [
            self[f"{name}.bias"] if f"{name}.bias" in self._keys else np.zeros_like(kernel[:, 0])
            for name, kernel in zip(names, kernels, strict=True)
        ]
        return dict(kernel=np.concatenate(kernels).T * scale, bias=np.concatenate(biases) * scale)

    def patches(self, name: str) -> Layer:
        """Returns the convolution that embeds patches, as a linear layer."""
        kernel = einops.rearrange(self[f"{name}.weight"], "d c y x -> (y x c) d")
        return dict(kernel=kernel, bias=self[f"{name}.bias"])


def _vit(config: Mapping[str, Any], activation: str, **own: Any) -> ViT:
    """Returns a ViT with the sizes that most families name alike, and with the fields in `own`."""
    if config["hidden_act"] != activation:
        raise ValueError(f"hidden_act is {config['hidden_act']!r}, not {activation!r}")
    if "mlp_width" not in own:
        own["mlp_width"] = config["intermediate_size"]
    return ViT(
        blocks=tuple(range(config["num_hidden_layers"])),
        width=config["hidden_size"],
        heads=config["num_attention_heads"],
        patch_size=config["patch_size"],
        grid=0 if "rope_base" in own else config["image_size"] // config["patch_size"],
        norm_eps=config["layer_norm_eps"],
        **own,
    )


class Mae(Family):
    """MAE's encoder. Its `mask_ratio` belongs to pre-training: here no patch is masked."""

    MODEL_TYPES: ClassVar[tuple[str, ...]] = ("vit_mae",)
    PREFIXES: ClassVar[tuple[str, ...]] = ("vit.",)  # Published checkpoints also hold a decoder.

    @staticmethod
    def architecture(config: Mapping[str, Any]) -> ViT:
        return _vit(config, "gelu")

    def embeddings(self, vit: ViT) -> dict[str, Any]:
        positions = self["embeddings.position_embeddings"][0]
        prefix = self["embeddings.cls_token"][0] + positions[:1]
        if vit.registers:
            prefix = np.concatenate([prefix, self["embeddings.register_tokens"][0]])
        return dict(
            prefix=prefix,
            positions=positions[1:].reshape(vit.grid, vit.grid, vit.width),
            patches=self.patches("embeddings.patch_embeddings.projection"),
        )

    def block(self, vit: ViT, index: int) -> dict[str, Any]:
        at = f"encoder.layer.{index}"
        return dict(
            attention_norm=self.norm(f"{at}.layernorm_before"),
            qkv=self.dense(*(f"{at}.attention.attention.{x}" for x in ("query", "key", "value"))),
            attention_out=self.dense(f"{at}.attention.output.dense"),
            mlp_norm=self.norm(f"{at}.layernorm_after"),
            mlp_in=self.dense(f"{at}.intermediate.dense"),
            mlp_out=self.dense(f"{at}.output.dense"),
        )


class Dinov2(Mae):
    """DINOv2, with or without registers. It names its embeddings as MAE does."""

    MODEL_TYPES = ("dinov2", "dinov2_with_registers")
    PREFIXES = ("dinov2.", "dinov2_with_registers.")

    @staticmethod
    def architecture(config: Mapping[str, Any]) -> ViT:
        with_registers = config["model_type"] == "dinov2_with_registers"
        mlp_width = int(config["hidden_size"] * config["mlp_ratio"])
        if config["use_swiglu_ffn"]:
            mlp_width = (mlp_width * 2 // 3 + 7) // 8 * 8
        return _vit(
            config,
            "gelu",
            mlp_width=mlp_width,
            registers=config["num_register_tokens"] if with_registers else 0,
            antialias=with_registers,
            swiglu=config["use_swiglu_ffn"],
        )

    def block(self, vit: ViT, index: int) -> dict[str, Any]:
        at = f"encoder.layer.{index}"
        mlp_in, mlp_out = ("weights_in", "weights_out") if vit.swiglu else ("fc1", "fc2")
        attention_scale, mlp_scale = (self[f"{at}.layer_scale{i}.lambda1"] for i in (1, 2))
        return dict(
            attention_norm=self.norm(f"{at}.norm1"),
            qkv=self.dense(*(f"{at}.attention.attention.{x}" for x in ("query", "key", "value"))),
            attention_out=self.dense(f"{at}.attention.output.dense", scale=attention_scale),
            mlp_norm=self.norm(f"{at}.norm2"),
            mlp_in=self.dense(f"{at}.mlp.{mlp_in}"),
            mlp_out=self.dense(f"{at}.mlp.{mlp_out}", scale=mlp_scale),
        )


class Dinov3(Family):
    """DINOv3's ViTs, which use RoPE in place of a table of positions."""

    MODEL_TYPES = ("dinov3_vit",)
    PREFIXES = ("model.",)

    @staticmethod
    def architecture(config: Mapping[str, Any]) -> ViT:
        return _vit(
            config,
            "silu" if config["use_gated_mlp"] else "gelu",
            registers=config["num_register_tokens"],
            swiglu=config["use_gated_mlp"],
            rope_base=float(config["rope_theta"]),
        )

    def embeddings(self, vit: ViT) -> dict[str, Any]:
        tokens = self["embeddings.cls_token"][0], self["embeddings.register_tokens"][0]
        return dict(
            prefix=np.concatenate(tokens), patches=self.patches("embeddings.patch_embeddings")
        )

    def block(self, vit: ViT, index: int) -> dict[str, Any]:
        at = f"layer.{index}"
        mlp_in = ("gate_proj", "up_proj") if vit.swiglu else ("up_proj",)
        attention_scale, mlp_scale = (self[f"{at}.layer_scale{i}.lambda1"] for i in (1, 2))
        return dict(
            attention_norm=self.norm(f"{at}.norm1"),
            qkv=self.dense(*(f"{at}.attention.{x}_proj" for x in "qkv")),
            attention_out=self.dense(f"{at}.attention.o_proj", scale=attention_scale),
            mlp_norm=self.norm(f"{at}.norm2"),
            mlp_in=self.dense(*(f"{at}.mlp.{x}" for x in mlp_in)),
            mlp_out=self.dense(f"{at}.mlp.down_proj", scale=mlp_scale),
        )


class Siglip(Family):
    """SigLIP's image tower, which has no CLS token. Its pooling head is left out."""

    MODEL_TYPES = ("siglip", "siglip_vision_model")
    PREFIXES = ("vision_model.",)
    # The published configs leave out whatever equals these defaults of the transformers library.
    DEFAULTS: ClassVar[dict[str, Any]] = dict(
        num_hidden_layers=12,
        hidden_size=768,
        num_attention_heads=12,
        intermediate_size=3072,
        patch_size=16,
        image_size=224,
        hidden_act="gelu_pytorch_tanh",
        layer_norm_eps=1e-6,
    )

    @staticmethod
    def architecture(config: Mapping[str, Any]) -> ViT:
        tower = config["vision_config"] if config["model_type"] == "siglip" else config
        return _vit(
            {**Siglip.DEFAULTS, **tower},
            "gelu_pytorch_tanh",
            pixel_mean=(0.5, 0.5, 0.5),
            pixel_std=(0.5, 0.5, 0.5),
            cls_token=False,
            tanh_gelu=True,
        )

    def embeddings(self, vit: ViT) -> dict[str, Any]:
        positions = self["embeddings.position_embedding.weight"]
        return dict(
            positions=positions.reshape(vit.grid, vit.grid, vit.width),
            patches=self.patches("embeddings.patch_embedding"),
        )

    def block(self, vit: ViT, index: int) -> dict[str, Any]:
        at = f"encoder.layers.{index}"
        return dict(
            attention_norm=self.norm(f"{at}.layer_norm1"),
            qkv=self.dense(*(f"{at}.self_attn.{x}_proj" for x in "qkv")),
            attention_out=self.dense(f"{at}.self_attn.out_proj"),
            mlp_norm=self.norm(f"{at}.layer_norm2"),
            mlp_in=self.dense(f"{at}.mlp.fc1"),
            mlp_out=self.dense(f"{at}.mlp.fc2"),
        )


_ALL: tuple[type[Family], ...] = (Dinov2, Dinov3, Mae, Siglip)
FAMILIES = {name: family for family in _ALL for name in family.MODEL_TYPES}
