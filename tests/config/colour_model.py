"""A third model in one file: it learns the mean colour of a store's frames."""

import sys
import types

import jax
import jax.numpy as jnp
import numpy as np

from sdm_jax.config.rules import Schema
from sdm_jax.data import mix, pipeline
from sdm_jax.data.sources import registry
from sdm_jax.training import sharding
from sdm_jax.training.run import Run, Start
from sdm_jax.training.workload import Workload


class Learner:
    constants = ()

    def init(self, key):
        return dict(colour=jnp.zeros(3))

    def loss(self, params, frames):
        return jnp.square(frames / 255 - params["colour"]).mean()


class ColourTask(Learner):
    def __init__(self, config, streams, mesh):
        self.config, self.mesh = config, mesh
        self.sampler = mix.Sampler(streams, config.batch_size, config.data.frames, config.seed)

    def batches(self, steps):
        data = self.config.data
        shape, by_clip = (self.config.batch_size, data.frames), sharding.by_clip(self.mesh)
        return pipeline.stream_batches(
            self.sampler.window, steps, shape, by_clip, data.threads, lambda batch: batch.frames
        )

    def evaluate(self, params):
        return {}


class ColourRun(Run):
    def sources(self):
        return [registry.own_videos(self.config, tests=[])]

    def start(self, store, streams, mesh):
        return Start(ColourTask(self.config, streams, mesh), {})


class ColourWorkload(Workload):
    learner = Learner()

    def inputs(self):
        config, size = self.config, self.config.features.image_size
        shape = (config.batch_size, config.data.frames, size, size, 3)
        return jax.ShapeDtypeStruct(shape, np.uint8), []

    def random_batch(self):
        return np.zeros(self.shapes[1].shape, np.uint8)


def install(monkeypatch):
    """Makes the package `colour`, with the three modules that a model's folder would hold."""
    modules = {
        "colour": {},
        "colour.rules": dict(SCHEMA=Schema("colour", {})),
        "colour.run": dict(RUN=ColourRun),
        "colour.workload": dict(WORKLOAD=ColourWorkload),
    }
    for name, names in modules.items():
        vars(module := types.ModuleType(name)).update(names)
        monkeypatch.setitem(sys.modules, name, module)
