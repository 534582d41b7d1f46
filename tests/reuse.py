"""Spares a worker from repeating work whose result it already has. conftest.py installs these."""

import dataclasses
import functools

import numpy as np
from flax.core.scope import Scope
from grain._src.python.dataset.transformations.shuffle import index_shuffle

from sdm_jax.training import loop

_trainer_of, _param, _firsts = loop.trainer_of, Scope.param, {}


def trainer_of(task, optimizer, mesh, accumulate):
    """Runs of SDM with equal learners share a trainer, so that the step is traced once."""
    if not hasattr(task, "learner"):
        return _trainer_of(task, optimizer, mesh, accumulate)
    shapes = {name: x.shape for name, x in optimizer.schedule.items()}
    key = task.learner, dataclasses.replace(optimizer, **shapes), mesh, accumulate
    if key not in _firsts:
        _firsts[key] = _trainer_of(task, optimizer, mesh, accumulate), task._diagnose
    trainer, task._diagnose = _firsts[key]
    return trainer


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
    # Grain takes milliseconds to find a place in a short list, and most runs have the same seed.
    index_shuffle.index_shuffle = functools.cache(index_shuffle.index_shuffle)
