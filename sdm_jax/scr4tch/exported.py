"""Writes and reads a trained Scr4tch as a small folder: its config and its weights."""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
import xxhash
from flax import traverse_util
from ml_collections import ConfigDict

from sdm_jax.config import add_later_keys, check, flatten, load_config
from sdm_jax.errors import UserError, check_format, named_damage
from sdm_jax.files import write_atomically
from sdm_jax.scr4tch.learner import Learner
from sdm_jax.scr4tch.model import Params
from sdm_jax.scr4tch.rules import SCR4TCH

FORMAT_VERSION = 1
ABOUT, WEIGHTS = "scr4tch.json", "scr4tch.safetensors"
BUILTIN_FOLDER = Path(__file__).with_name("builtin")
# An export is made to be shared, so these keys, which can name a user's folders, get the defaults.
PRIVATE = (
    "wandb",
    "data.root",
    "data.videos",
    "evaluation.posed",
    "evaluation.davis",
    "evaluation.footage",
)


def write(folder: Path, config: ConfigDict, step: int, params: Params) -> None:
    """Writes a model into a folder, in place of any earlier export of Scr4tch there."""
    shared, defaults = ConfigDict(config.to_dict()), flatten(load_config(SCR4TCH))
    shared.update_from_flattened_dict({key: defaults[key] for key in PRIVATE})
    weights = safetensors.numpy.save(traverse_util.flatten_dict(jax.device_get(params), sep="."))
    about = dict(format=FORMAT_VERSION, step=step, checksum=xxhash.xxh3_64_hexdigest(weights))
    write_atomically(folder / WEIGHTS, weights)
    write_atomically(
        folder / ABOUT, json.dumps(about | dict(config=shared.to_dict()), indent=1).encode()
    )


def read_about(folder: Path) -> dict[str, Any]:
    """Returns an export's `step`, checked `config` and weights' `checksum`. It uses no device."""
    path = folder / ABOUT
    with named_damage(f"{path}: is damaged. Export or copy the model again."):
        about = json.loads(path.read_bytes())
        check_format(path, about["format"], FORMAT_VERSION)
        add_later_keys(about["config"])
        check(config := ConfigDict(about["config"]))
        return dict(step=int(about["step"]), config=config, checksum=about["checksum"])


def read_params(folder: Path, about: dict[str, Any]) -> Params:
    """Returns an export's weights, given the result of `read_about`."""
    path = folder / WEIGHTS
    weights = path.read_bytes() if path.is_file() else b""
    if xxhash.xxh3_64_hexdigest(weights) == about["checksum"]:
        params = traverse_util.unflatten_dict(safetensors.numpy.load(weights), sep=".")
        shapes = jax.eval_shape(Learner.of(about["config"]).init, jax.random.key(0))
        if jax.tree.map(np.shape, params) == jax.tree.map(np.shape, shapes):
            return jax.device_put(params)
    raise UserError(
        f"{path}: is missing, or does not match {ABOUT}. Export or copy the model again."
    )
