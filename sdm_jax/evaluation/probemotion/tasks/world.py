"""The world tasks, which regress camera and object motion in rendered natural scenes.

Both the camera and objects move, and the textures are ones that training has not seen. These tasks
are ours, and not the paper's.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from sdm_jax.data.sources.source import clip_name
from sdm_jax.data.sources.world import World
from sdm_jax.errors import AbsentError
from sdm_jax.evaluation.probemotion.task import Example, Problem, Task
from sdm_jax.scenes.folders import WorldClips
from sdm_jax.scenes.world import truth
from sdm_jax.sdm.probes.linear import ROTATIONS, TRANSLATIONS

SOURCE = "world_probes"


def camera_task(config: ConfigDict) -> Task:
    return _task(
        config, "world_camera", "primary", (*TRANSLATIONS, *ROTATIONS), truth.camera_motion
    )


def object_task(config: ConfigDict) -> Task:
    return _task(config, "world_object", "residual", TRANSLATIONS, truth.object_motion)


def _task(
    config: ConfigDict,
    name: str,
    token: str,
    components: Sequence[str],
    motion: Callable[[truth.Geometry], np.ndarray],
) -> Task:
    options, frames = config.probe.world, config.data.frames
    if not options.clips:
        raise AbsentError("config.probe.world.clips: is 0. Give a number of scenes, such as 1024.")

    def examples(split: str, count: int) -> list[Example]:
        targets = [motion(truth.geometry(split, i, frames))[-1] for i in range(count)]
        known = (i for i, target in enumerate(targets) if np.isfinite(target).all())
        return [Example(SOURCE, clip_name(split, i), frames - 1, targets[i]) for i in known]

    counts = dict(probe=options.clips, test=options.test_clips)
    train, test = (examples(split, count) for split, count in counts.items())
    root, features = Path(config.data.root).expanduser(), config.features
    splits = [
        WorldClips(root, split, count, frames, features.image_size, features.fps)
        for split, count in counts.items()
    ]
    notes = ["Targets are those of the table of `sdm embed`. Movers out of view are left out."]
    return Task(
        name,
        token,
        frames,
        [World(splits, SOURCE)],
        [Problem(name, train, test)],
        components,
        notes=notes,
    )
