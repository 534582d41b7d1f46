"""Loads a backbone by its Hugging Face name or folder. It reads only JSON and safetensors."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import numpy as np
import safetensors
from flax import traverse_util
from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError

from sdm_jax.backbones.architectures import KNOWN, with_blocks
from sdm_jax.backbones.backbone import Backbone
from sdm_jax.backbones.families import FAMILIES, Dinov3
from sdm_jax.backbones.vit import param_shapes
from sdm_jax.errors import UserError

CONFIG, WEIGHTS, PIXELS = "config.json", "model.safetensors", "preprocessor_config.json"

_ADVICE_IF_MISSING = {
    PIXELS: "download the model to a folder, and give that",
    CONFIG: f"give a Hugging Face model, or a folder with {CONFIG} and {WEIGHTS}",
    WEIGHTS: "pickled weights such as pytorch_model.bin are never read, so download that file, "
    "or write it with save_pretrained in transformers",
}


class UnreachableError(UserError):
    """Raised when a backbone's file can be had neither from the hub nor from its cache."""


def load_backbone(name: str | Path, blocks: Sequence[int] | None = None) -> Backbone:
    """Loads a frozen backbone.

    Args:
        name: A Hugging Face name, a folder with config.json and model.safetensors, or "random":
            a tiny ViT with fixed random weights that needs no network.
        blocks: The blocks whose outputs are concatenated, always in the model's order. Negative
            indices count from the end; None or empty means all.

    Raises:
        UserError: If the model cannot be fetched, is damaged or unsupported, or lacks a block.
    """
    name = str(name)
    if name == "random":
        return _random_backbone(blocks)

    config = _read_config(name)
    family = FAMILIES[config["model_type"]]
    try:
        whole = family.architecture(config)
        vit = with_blocks(name, whole, blocks)
        if family is Dinov3:  # Its satellite models differ from the others only in these.
            vit = vit.clone(**_pixel_statistics(name))
        with _open_weights(name) as file:
            weights = family(file)
            params = weights.embeddings(vit)
            for i in range(vit.blocks[-1] + 1):
                params[f"block{i}"] = weights.block(vit, i)
        if jax.tree.map(np.shape, params) != jax.tree.map(np.shape, param_shapes(vit)):
            raise ValueError("their shapes differ")
    except UserError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UserError(
            f"{name}: {CONFIG} and {WEIGHTS} do not make a standard {config['model_type']} model "
            f"({cause}); take both, unchanged, from the same model."
        ) from error
    return Backbone(name, vit, jax.device_put(params))


def _random_backbone(blocks: Sequence[int] | None) -> Backbone:
    whole = KNOWN["random"]
    vit = with_blocks("random", whole, blocks)
    # NumPy promises never to change RandomState's stream, so stores keep matching the digest.
    rng = np.random.RandomState(0)
    weights = {}
    for key, leaf in sorted(traverse_util.flatten_dict(param_shapes(whole)).items()):
        std = leaf.shape[0] ** -0.5 if key[-1] == "kernel" else 0.02
        mean = 1.0 if key[-1] == "scale" else 0.0
        weights[key] = rng.normal(mean, std, leaf.shape).astype(np.float32)
    # The whole model was drawn, so that a block's weights do not depend on which blocks are chosen.
    kept = {key: weights[key] for key in traverse_util.flatten_dict(param_shapes(vit))}
    return Backbone("random", vit, jax.device_put(traverse_util.unflatten_dict(kept)))


def _read_config(name: str) -> dict[str, Any]:
    path = _find(name, CONFIG)
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path}: not valid JSON ({error}); download it again.") from error
    model_type = config.get("model_type") if isinstance(config, dict) else None
    if model_type not in FAMILIES:
        raise UserError(
            f"{name}: model_type {model_type!r} is not supported; "
            f"choose a model of one of the types {', '.join(FAMILIES)}."
        )
    return config


def _pixel_statistics(name: str) -> dict[str, Any]:
    """Returns the mean and deviation of the pixels, unless the model is a folder without them."""
    if Path(name).is_dir() and not Path(name, PIXELS).is_file():
        return {}
    stated = json.loads(_find(name, PIXELS).read_bytes())
    return dict(pixel_mean=tuple(stated["image_mean"]), pixel_std=tuple(stated["image_std"]))


def _open_weights(name: str) -> Any:
    path = _find(name, WEIGHTS)
    try:
        return safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise UserError(
            f"{path}: the weights are cut short or damaged; "
            f"delete {path.resolve()} and download them again."
        ) from error


def _find(name: str, filename: str) -> Path:
    """Returns the local path of a model's file, downloading it if `name` is not a folder."""
    missing = UserError(f"{name}: there is no {filename}; {_ADVICE_IF_MISSING[filename]}.")
    if Path(name).is_dir():
        if not Path(name, filename).is_file():
            raise missing
        return Path(name, filename)
    try:
        return Path(huggingface_hub.hf_hub_download(name, filename))
    except RemoteEntryNotFoundError as error:
        raise missing from error
    except Exception as error:  # The HTTP client's errors, such as a proxy's, pass through as is.
        with contextlib.suppress(OSError, ValueError):
            return Path(huggingface_hub.hf_hub_download(name, filename, local_files_only=True))
        # Any other refusal arrives as the cause of an error that blames the connection.
        response = getattr(error.__cause__, "response", None)
        if isinstance(error, GatedRepoError) or getattr(response, "status_code", None) == 403:
            raise UserError(
                f"{name}: Hugging Face refused access to {filename}. For a gated model, such as "
                "DINOv3, accept its licence on its page there and run `hf auth login` with a token "
                f"that may read it; or give a folder with {CONFIG} and {WEIGHTS}."
            ) from error
        raise UnreachableError(
            f"{name}: not a folder, and {filename} could not be fetched from Hugging Face "
            f"({type(error).__name__}); check the name and the network, or give a folder with "
            f"{CONFIG} and {WEIGHTS}."
        ) from error
