"""What an export holds, and how JAX reads one back. `sdm_jax.export` writes them."""

import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax import traverse_util
from ml_collections import ConfigDict

from sdm_jax.backbones.backbone import Backbone, vit_of
from sdm_jax.backbones.loading import UnreachableError, load_backbone
from sdm_jax.backbones.vit import param_shapes
from sdm_jax.config import add_later_keys
from sdm_jax.data.projection import Projection
from sdm_jax.errors import MALFORMED, UserError
from sdm_jax.files import on_disk
from sdm_jax.sdm.hub import WEIGHTS, check_weights, damaged_weights, is_hub_name, read_config
from sdm_jax.sdm.readout import Readout
from sdm_jax.sdm.trained import Encoder, untrained

# An export is made to be shared, so it holds none of the config's paths.
EXPORTED_KEYS = (
    "seed",
    "steps",
    "batch_size",
    "learning_rate",
    "optimizer",
    "model",
    "initialisation",
    "loss",
    "features",
)

Tensors = dict[str, np.ndarray]


def read(folder: Path) -> Encoder:
    """Loads the export in a folder, and fetches its backbone if the export does not hold it."""
    about = read_config(folder)
    try:
        history = about["training"]
        step, config = history.pop("step"), ConfigDict(history.pop("config"))
        add_later_keys(config)
        if config.model.variant:  # None is ever exported, and a download must not choose an import.
            raise ValueError("the config names a variant")
        backbone = Backbone(config.features.backbone, vit_of(about["backbone"]), {})
        model, shapes = untrained(config, backbone)
        with on_disk(folder / WEIGHTS) as path:
            check_weights(path, about)
            stored = safetensors.numpy.load_file(path)
        if not all(np.isfinite(x).all() for x in stored.values()):
            raise ValueError("a weight is not finite")
        tree = from_torch(stored, _shapes(about, config, backbone, shapes))
    except (OSError, *MALFORMED, safetensors.SafetensorError) as error:
        raise damaged_weights(folder) from error
    if "backbone_digest" in about:
        backbone = _fetch_backbone(backbone, about["backbone_digest"])
    else:
        backbone = dataclasses.replace(backbone, params=jax.device_put(tree["backbone"]))
    return Encoder(
        config,
        step,
        backbone,
        Projection(**tree["projection"]) if config.features.projection else None,
        model,
        jax.device_put(tree["dynamics"]),
        probes={of: _readout(tree["probes"][of], x) for of, x in about["probes"].items()},
        history=history,
    )


def _readout(arrays: dict[str, np.ndarray], about: dict[str, Any]) -> Readout:
    if "network" in about:
        return Readout.take(arrays, "", about)
    return Readout(arrays["kernel"], arrays["bias"], about)


def _fetch_backbone(wanted: Backbone, digest: str) -> Backbone:
    """Loads the backbone by its name from the hub or the hub's cache, and checks its digest."""
    name = wanted.name
    fetch = f"`hf download {name} config.json model.safetensors`"
    try:
        params = load_backbone(name, wanted.blocks).params
    except UnreachableError as error:
        raise UserError(
            f"The model needs its backbone, {name}, which is not in the Hugging Face cache and "
            f"could not be downloaded. Run {fetch} where there is a network, and copy that "
            "machine's ~/.cache/huggingface here."
        ) from error
    if (backbone := dataclasses.replace(wanted, params=params)).digest != digest:
        raise UserError(
            f"{name}: is not the backbone that the model was trained with. Its copy here may be "
            f"damaged: fetch it again, adding --force-download to {fetch}."
        )
    return backbone


def _shapes(
    about: dict[str, Any], config: ConfigDict, backbone: Backbone, dynamics: Any
) -> dict[str, Any]:
    """Returns the shapes of all the arrays that the export's weights file must hold."""

    def shape(*dims: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(dims, np.float32)

    def probe_shapes(probe: dict[str, Any]) -> dict[str, jax.ShapeDtypeStruct]:
        columns = len(probe["columns"])
        linear = dict(kernel=(config.model.width, columns), bias=(columns,))
        return {name: shape(*dims) for name, dims in probe.get("network", linear).items()}

    shapes = dict(
        dynamics=dynamics, probes={of: probe_shapes(x) for of, x in about["probes"].items()}
    )
    if "backbone_digest" not in about:
        shapes["backbone"] = param_shapes(backbone.vit)
    if kept := config.features.projection:
        channels = backbone.channels
        shapes["projection"] = dict(mean=shape(channels), matrix=shape(channels, kept))
    return shapes


def describe(model: Encoder) -> dict[str, Any]:
    """Returns the model's step, shareable settings and history, as values that JSON can hold."""
    config = json.loads(model.config.to_json())
    shared = {key: config[key] for key in EXPORTED_KEYS if key in config}
    shared["data"] = dict(frames=config["data"]["frames"])
    if not is_hub_name(name := shared["features"]["backbone"]):
        shared["features"]["backbone"] = Path(name).name
    return dict(step=model.step, config=shared, **model.history)


def to_torch(tree: Mapping[str, Any]) -> Tensors:
    """Flattens a tree of Flax parameters into arrays with PyTorch's names and layout."""
    return {
        _name(path): np.ascontiguousarray(_transposed(path, np.asarray(leaf)))
        for path, leaf in traverse_util.flatten_dict(dict(tree)).items()
    }


def from_torch(tensors: Tensors, shapes: Mapping[str, Any]) -> dict[str, Any]:
    """Rebuilds the tree that `shapes` describes from PyTorch's tensors, in float32.

    Raises:
        KeyError: If a tensor is missing.
        ValueError: If a tensor has the wrong shape, or has no place in the tree.
    """
    flat = {}
    for path, shape in traverse_util.flatten_dict(dict(shapes)).items():
        flat[path] = _transposed(path, tensors[_name(path)]).astype(np.float32, order="C")
        if flat[path].shape != shape.shape:
            raise ValueError(f"{_name(path)} has another shape")
    if len(flat) != len(tensors):
        raise ValueError("some tensors have no place")
    return traverse_util.unflatten_dict(flat)


def _name(path: tuple[str, ...]) -> str:
    leaf = "weight" if path[-1] in ("kernel", "scale") else path[-1]
    return re.sub(r"blocks?_?(\d+)", r"blocks.\1", ".".join([*path[:-1], leaf]))


def _transposed(path: tuple[str, ...], array: np.ndarray) -> np.ndarray:
    return array.T if path[-1] == "kernel" else array
