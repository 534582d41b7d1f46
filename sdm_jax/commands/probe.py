"""`sdm probe`: scores trained runs with their model's own evaluation, and writes their reports."""

import pkgutil
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from sdm_jax.config.models import model_name, model_of
from sdm_jax.errors import UserError


def run(config: ConfigDict, workdir: Sequence[Path], extract: bool) -> int:
    """Scores each run in `workdir` on the tests that the config names."""
    if not (probe := model_of(config).probe):
        raise UserError(f"`sdm probe`: the model {model_name(config)} has no evaluation.")
    return pkgutil.resolve_name(probe)(config, workdir, extract)
