"""The models that a config can name, and where the commands find what they need of each.

A model is a package with three entry points, beside whatever else it holds:

    rules.SCHEMA        a `config.rules.Schema`: the values that its configs may have
    run.RUN             a subclass of `training.run.Run`: its data and its training task
    workload.WORKLOAD   a subclass of `training.workload.Workload`: its step, without data

They are named and not imported, so that a command loads only what it uses. `sdm plan`, for example,
runs where no video or data library is installed.
"""

import dataclasses
import pkgutil
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from sdm_jax.config.rules import Schema
from sdm_jax.errors import UserError

DEFAULT = "sdm"  # of a config without `architecture`


@dataclasses.dataclass(frozen=True)
class Model:
    """Where a model's code is. All but `package` are optional.

    Attributes:
        package: The package that holds the three entry points.
        probe: The function `(config, workdirs, extract) -> exit status` behind `sdm probe`.
        benchmarks: The module behind `sdm bench`, with the functions `measure` and `as_text`.
        before_training: A function `(config, earlier record, backbone)` to fit the devices.
        after_training: A function `(config, workdir)` to call once a run has reached its last step.
    """

    package: str
    probe: str = ""
    benchmarks: str = ""
    before_training: str = ""
    after_training: str = ""

    @property
    def schema(self) -> Schema:
        return self.entry_point("rules:SCHEMA")

    def entry_point(self, name: str) -> Any:
        """Imports an object from the model's package, by a name such as "run:RUN"."""
        return pkgutil.resolve_name(f"{self.package}.{name}")


MODELS = dict(
    sdm=Model(
        "sdm_jax.sdm",
        probe="sdm_jax.evaluation.probemotion.evaluate:probe",
        benchmarks="sdm_jax.performance.bench_sdm",
        before_training="sdm_jax.performance.sizing:fit_to_devices",
        after_training="sdm_jax.evaluation.calibration.calibrate:after_training",
    ),
    scr4tch=Model(
        "sdm_jax.scr4tch",
        probe="sdm_jax.evaluation.scr4tch.report:run",
        benchmarks="sdm_jax.performance.bench_scr4tch",
    ),
)


def model_name(config: ConfigDict | Mapping[str, Any]) -> str:
    """Returns the key of `MODELS` that a config names in `architecture`."""
    name = config.get("architecture", DEFAULT)
    if not (isinstance(name, str) and name in MODELS):
        raise UserError(
            f"config.architecture: {name!r} is not allowed. Give {' or '.join(MODELS)}."
        )
    return name


def model_of(config: ConfigDict | Mapping[str, Any]) -> Model:
    """Returns the model that a config names."""
    return MODELS[model_name(config)]
