"""Spares a worker from repeating work whose result it already has. conftest.py installs these."""

import dataclasses
import functools

import numpy as np
from flax.core.scope import Scope
from grain._src.python.dataset.transformations.shuffle import index_shuffle

from sdm_jax.sdm.workload import SdmWorkload
from sdm_jax.training import loop

_trainer_of, _param, _trainers, _diagnoses = loop.trainer_of, Scope.param, {}, {}


def trainer_of(task, optimizer, mesh, accumulate):
    """Runs and workloads of SDM with equal learners share a trainer, and so a traced step."""
    if not hasattr(task, "learner"):
        return _trainer_of(task, optimizer, mesh, accumulate)
    shapes = {name: x.shape for name, x in optimizer.schedule.items()}
    key = task.learner, dataclasses.replace(optimizer, **shapes), mesh, accumulate
    if key not in _trainers:
        _trainers[key] = _trainer_of(task.learner, optimizer, mesh, accumulate)
    if hasattr(task, "_diagnose"):
        task._diagnose = _diagnoses.setdefault(task.learner, task._diagnose)
    return _trainers[key]


@functools.wraps(_param)
def param(scope, name, init, *arguments, **options):
    """Flax traces a weight's initialiser at every use, only to check the shape passed to it."""
    value = scope.get_variable("params", name)
    if value is None or arguments[:1] != (np.shape(value),):
        return _param(scope, name, init, *arguments, **options)
    scope.reserve(name, "params")
    return value


def install():
    loop.trainer_of, Scope.param = trainer_of, param
    SdmWorkload.trainer = property(lambda x: trainer_of(x, x.optimizer, x.mesh, x.accumulate))
    # Grain takes milliseconds to find a place in a short list, and most runs have the same seed.
    index_shuffle.index_shuffle = functools.cache(index_shuffle.index_shuffle)
