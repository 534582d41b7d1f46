"""Starting a run from a trained model, `config.init_from`, which brings its own features."""

import logging
from pathlib import Path

from ml_collections import ConfigDict

from sdm_jax.backbones.backbone import Backbone
from sdm_jax.config import flatten, load_config, overridden_keys
from sdm_jax.data import prepare
from sdm_jax.data.projection import Projection
from sdm_jax.errors import UserError
from sdm_jax.sdm import loading
from sdm_jax.sdm.trained import Encoder
from sdm_jax.training.workdir import saved_step

log = logging.getLogger(__name__)


def inherit(config: ConfigDict, workdir: Path | None = None) -> Encoder | None:
    """Loads the model to start from, if any, and gives the config its shape and features.

    A run that has a checkpoint stands in for that model, which may since have moved.
    """
    if not config.init_from:
        return None
    try:
        resumed = workdir if workdir and saved_step(workdir) else None
        parent = loading.load_run(resumed) if resumed else loading.load(config.init_from)
    except UserError as error:
        raise UserError(f"config.init_from: {error}") from error
    given, defaults, taken = flatten(config), flatten(load_config("sdm")), {}
    for key, value in flatten(parent.config).items():
        if key.startswith(("model.", "features.")) and not key.endswith(".dtype"):
            value = tuple(value) if isinstance(value, list) else value
            chosen = key in overridden_keys(config) or given[key] != defaults[key]
            if chosen and given[key] != value:
                raise UserError(
                    f"config.{key}: is {given[key]!r}, but the model in config.init_from has "
                    f"{value!r}. Leave it out, and the model's is used."
                )
            if given[key] != value:
                taken[key] = value
    config.update_from_flattened_dict(taken)
    if taken:
        log.info("config.init_from sets %s", ", ".join(f"{key}={x}" for key, x in taken.items()))
    return parent


def features(config: ConfigDict, parent: Encoder | None) -> tuple[Backbone, Projection | None]:
    """The backbone, and the projection that the store must have, if that is settled."""
    if not parent:
        return prepare.open_backbone(config), None
    return parent.backbone.with_dtype(config.features.dtype), parent.projection
