"""`sdm bench`: runs the benchmarks of the model that a config names."""

import importlib
from collections.abc import Sequence
from json import dumps

import jax
from ml_collections import ConfigDict

from sdm_jax.config.models import model_name, model_of
from sdm_jax.errors import UserError


def run(config: ConfigDict, parts: Sequence[str], rounds: int, no_compile: bool, json: bool) -> int:
    """Times each of `parts` for `rounds` rounds, and prints the medians."""
    if not (module := model_of(config).benchmarks):
        raise UserError(f"`sdm bench`: the model {model_name(config)} has no benchmarks.")
    benchmarks = importlib.import_module(module)
    measured = benchmarks.measure(config, parts, rounds, compiled=not no_compile)
    metrics = dict(backend=jax.default_backend(), device=jax.devices()[0].device_kind, **measured)
    print(dumps(metrics) if json else benchmarks.as_text(metrics))
    return 0
