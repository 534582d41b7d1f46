"""Lists the probe tasks, and builds one from its name."""

import importlib

from ml_collections import ConfigDict

from sdm_jax.errors import UserError
from sdm_jax.evaluation.probemotion.task import Task

# Each task is built by a function of this package, given here as its module and its name.
TASKS = dict(
    synthetic_camera=("synthetic", "camera_task"),
    synthetic_object=("synthetic", "object_task"),
    world_camera=("world", "camera_task"),
    world_object=("world", "object_task"),
    kubric_camera=("kubric", "camera_task"),
    kubric_object=("kubric", "object_task"),
    dl3dv=("dl3dv", "task"),
    davis=("static", "davis_task"),
    youtube_vos=("static", "youtube_vos_task"),
    camerabench=("camerabench", "task"),
    ssv2=("ssv2", "task"),
)


def chosen(config: ConfigDict) -> list[str]:
    """Returns the tasks that `config.probe.tasks` names, or all if it is empty, in TASKS' order."""
    names = config.probe.tasks.lower().replace(",", " ").split()
    for name in names:
        if name not in TASKS:
            raise UserError(
                f"config.probe.tasks: {name!r} is not a task. Choose from {', '.join(TASKS)}."
            )
    return [name for name in TASKS if name in names or not names]


def build(name: str, config: ConfigDict) -> Task:
    """Builds the named task from the datasets that the config points to.

    Raises:
        AbsentError: If the task's data is not there.
        UserError: If it is there, but cannot be used.
    """
    module, function = TASKS[name]
    return getattr(importlib.import_module(f"{__package__}.{module}"), function)(config)
