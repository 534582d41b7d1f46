"""Lists ProbeMotion's tasks, and builds one from its name. Each kind of data has a module."""

import pkgutil

from ml_collections import ConfigDict

from sdm_jax.errors import UserError
from sdm_jax.evaluation.probemotion.task import Task

# Each task is built by a function of this package: its module, its name, and any arguments that
# follow the config.
TASKS = dict(
    synthetic_camera=("rendered", "synthetic", "camera"),
    synthetic_object=("rendered", "synthetic", "object"),
    world_camera=("rendered", "world", "camera"),
    world_object=("rendered", "world", "object"),
    kubric_camera=("rendered", "kubric", "camera"),
    kubric_object=("rendered", "kubric", "object"),
    dl3dv=("dl3dv", "task"),
    davis=("static", "task", "davis"),
    youtube_vos=("static", "task", "youtube_vos"),
    camerabench=("classes", "camerabench_task"),
    ssv2=("classes", "ssv2_task"),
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
    module, function, *arguments = TASKS[name]
    return pkgutil.resolve_name(f"{__package__}.{module}:{function}")(config, *arguments)
