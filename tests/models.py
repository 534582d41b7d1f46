"""Models with random weights, which need no training."""

import functools
import importlib.util
import sys

import jax
import numpy as np

from sdm_jax.backbones.architectures import KNOWN
from sdm_jax.backbones.backbone import Backbone
from sdm_jax.backbones.brightness import with_brightness
from sdm_jax.backbones.vit import param_shapes
from sdm_jax.config import load_config
from sdm_jax.data.projection import Projection
from sdm_jax.export import folder
from sdm_jax.sdm import run_readouts
from sdm_jax.sdm.probe_results import Score, TaskResult
from sdm_jax.sdm.trained import Encoder, untrained


def random_tree(shapes, rng):
    """No weight is left at a telling 0 or 1."""

    def draw(path, leaf):
        kind = path[-1].key
        std = leaf.shape[0] ** -0.5 if kind == "kernel" else 0.3
        return rng.normal(kind == "scale", std, leaf.shape).astype(np.float32)

    return jax.tree.map_with_path(draw, shapes)


def probed(task, probe, truth, axes="camera"):
    """The result of a probe [D + 1, K] that predicts `truth` exactly."""
    token = "residual" if task.endswith("object") else "primary"
    scores = [Score(task, token, 3, True, "mse", *[0.5] * 5)]
    return TaskResult(task, token, (), (), 9, 9, scores, truth, truth, (), probe, axes, "a metre")


def random_model(overrides=None, vit=KNOWN["random"], name="smoke", seed=0):
    config, rng = load_config(name, overrides), np.random.default_rng(seed)
    vit = with_brightness(vit, config.features.brightness)
    backbone = Backbone("random", vit, random_tree(param_shapes(vit), rng))
    model, shapes = untrained(config, backbone)
    projection = None
    if kept := config.features.projection:
        mean, matrix = rng.normal(0, 0.1, vit.channels), rng.normal(0, 0.1, (vit.channels, kept))
        projection = Projection(mean.astype(np.float32), matrix.astype(np.float32))
    results = [
        probed(task, rng.normal(0, 0.02, (model.width + 1, size)), rng.normal(0, 0.1, (9, size)))
        for task, size in dict(synthetic_camera=6, synthetic_object=3).items()
    ]
    history = dict(data=dict(synthetic="1"), held_out={}, scores=[], parent=None)
    params = random_tree(shapes, rng)
    return Encoder(
        config, 0, backbone, projection, model, params, run_readouts.choose(results), history
    )


@functools.cache
def small_model():
    return random_model({"features.projection": 24, "model.pair_mixing": True})


def exported(model, path):
    folder.write(model, path)
    return path


def in_pytorch(path):
    """By the export's own module."""
    spec = importlib.util.spec_from_file_location("modeling_sdm", path / "modeling_sdm.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.SDM.from_pretrained(path)
