"""The Kubric tasks, which regress camera and object motion in scenes where both move."""

from collections.abc import Callable, Sequence

import numpy as np
from ml_collections import ConfigDict

from sdm_jax.data.sources import kubric
from sdm_jax.data.sources.source import clip_name
from sdm_jax.errors import AbsentError
from sdm_jax.evaluation.probemotion.balance import balance_motion
from sdm_jax.evaluation.probemotion.task import Example, Problem, Task
from sdm_jax.scenes import targets
from sdm_jax.scenes.kubric import output
from sdm_jax.scenes.kubric.output import Motion
from sdm_jax.scenes.synthetic.recipe import PROBE_SPLITS

FRAMES = 4
SOURCE = "kubric_probe"


def camera_task(config: ConfigDict) -> Task:
    def target(motion: Motion) -> np.ndarray:
        return targets.camera_motion(*motion.camera_to_world[-2:])

    return _task(config, "kubric_camera", "primary", targets.CAMERA, target)


def object_task(config: ConfigDict) -> Task:
    def target(motion: Motion) -> np.ndarray:
        earlier, later = motion.object_positions[0, -2:]
        camera = motion.camera_to_world[-1]
        return targets.object_motion(later - earlier, camera, config.probe.object_axes)

    return _task(config, "kubric_object", "residual", targets.OBJECT, target)


def _task(
    config: ConfigDict,
    name: str,
    token: str,
    components: Sequence[str],
    target: Callable[[Motion], np.ndarray],
) -> Task:
    scenes = kubric.scenes_of(config, PROBE_SPLITS)
    if scenes.frames < FRAMES or not all(scenes.counts.values()):
        raise AbsentError(
            f"config.probe.kubric: the task needs training and test scenes of {FRAMES} frames or "
            "more. Raise its counts or config.data.kubric.frames, and run `sdm render`."
        )
    if missing := scenes.missing():
        raise AbsentError(
            f"{scenes.folder}: lacks {len(missing):,} of the probe's Kubric scenes. Run `make "
            "kubric` once, and then `sdm render` with this config and kubric in config.data.mix. "
            f"It writes probe/ and test/ there: {output.LAYOUT}."
        )

    def example(split: str, index: int) -> Example:
        motion = output.read_metadata(scenes.path(split, index)).motion
        return Example(SOURCE, clip_name(split, index), scenes.frames - 1, target(motion))

    splits = []
    for split, count in scenes.counts.items():
        splits.append([example(split, i) for i in range(count)])
    train, test = balance_motion(*splits)
    sources, problems = [kubric.Rendered(scenes, SOURCE)], [Problem(name, train, test)]
    return Task(name, token, FRAMES, sources, problems, components, notes=[*scenes.stand_ins()])
