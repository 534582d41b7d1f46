"""`sdm probe`: scores trained runs with their model's own evaluation, or fits a user's labels."""

import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from sdm_jax.config.models import model_name, model_of
from sdm_jax.errors import UserError


def run(config: ConfigDict | None, workdir: Sequence[Path], extract: bool, **own: Any) -> int:
    """Scores each run in `workdir` on the tests that the config names.

    Without a config, it fits a probe to a user's labels, with the options in `own`.
    """
    if config is None:
        return pkgutil.resolve_name("sdm_jax.evaluation.labels.run:run")(**own)
    if not (probe := model_of(config).probe):
        raise UserError(f"`sdm probe`: the model {model_name(config)} has no evaluation.")
    return pkgutil.resolve_name(probe)(config, workdir, extract)
