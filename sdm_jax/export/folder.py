"""Writes a trained model as an export's folder."""

import dataclasses
import json
from pathlib import Path

import safetensors.numpy

from sdm_jax.errors import UserError
from sdm_jax.export import bundle, card
from sdm_jax.files import write_atomically
from sdm_jax.sdm import exports, hub
from sdm_jax.sdm.exports import describe
from sdm_jax.sdm.trained import Encoder
from sdm_jax.sdm.variants import refuse_variant


def write(model: Encoder, folder: Path, with_backbone: bool = True) -> None:
    """Writes a model's weights, config, PyTorch module and model card into a folder.

    Args:
        model: The trained model.
        folder: The folder to write into. An earlier export there is replaced.
        with_backbone: Whether to include the backbone's weights. Without them the export is small,
            but it has no PyTorch module and only JAX loads it.

    Raises:
        UserError: If files that are not an export's would be overwritten, or if a backbone that is
            left out has no Hugging Face name.
    """
    refuse_variant(model.config, "export")
    hub.check_replaceable(folder)
    backbone, vit = model.backbone, model.backbone.vit
    config = dict(
        model_type="sdm",
        format=hub.EXPORT_FORMAT,
        image_size=model.config.features.image_size,
        fps=model.config.features.fps,
        # Every field is written, so that the PyTorch module needs no defaults of its own.
        backbone=backbone.architecture
        | dict(cls_token=vit.cls_token, tanh_gelu=vit.tanh_gelu, rope_base=vit.rope_base)
        | dict(brightness=model.config.features.brightness),
        probes={of: probe.about for of, probe in model.probes.items()},
        training=describe(model),
    )
    probes = {
        of: x.tensors if x.network else dict(kernel=x.weight, bias=x.bias)
        for of, x in model.probes.items()
    }
    tree = dict(dynamics=model.params, probes=probes)
    if with_backbone:
        tree["backbone"], config["auto_map"] = backbone.params, hub.AUTO_MAP
    elif hub.is_hub_name(name := model.config.features.backbone):
        config["backbone_digest"] = backbone.digest
    else:
        raise UserError(f"--without-backbone: {name} is not a Hugging Face name. Leave that out.")
    if model.projection:
        tree["projection"] = dataclasses.asdict(model.projection)
    weights = safetensors.numpy.save(exports.to_torch(tree), dict(format="pt"))
    # The weights are written first and moved into place last. So a full disk leaves an earlier
    # export whole, and a killed process never leaves weights beside another export's files.
    new_weights = folder / f"{hub.WEIGHTS}.new"
    write_atomically(new_weights, weights)
    config["sha256"] = hub.checksum(new_weights)
    (folder / hub.WEIGHTS).unlink(missing_ok=True)
    write_atomically(folder / hub.CONFIG, json.dumps(config, indent=1).encode())
    (folder / hub.MODULE).unlink(missing_ok=True)
    if with_backbone:
        write_atomically(folder / hub.MODULE, bundle.source().encode())
    write_atomically(folder / hub.CARD, card.text(config).encode())
    new_weights.replace(folder / hub.WEIGHTS)
