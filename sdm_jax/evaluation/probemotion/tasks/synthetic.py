"""The synthetic tasks, which regress camera and object motion in ray-cast scenes.

Both the camera and the object move, and the textures are ones that training has not seen.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from sdm_jax.data.sources.source import clip_name
from sdm_jax.data.sources.synthetic import Synthetic
from sdm_jax.evaluation.probemotion.task import Example, Problem, Task
from sdm_jax.scenes import targets
from sdm_jax.scenes.folders import Clips
from sdm_jax.scenes.synthetic import recipe

SOURCE = "synthetic_probes"


def camera_task(config: ConfigDict) -> Task:
    def target(scene: recipe.RayCastScene) -> np.ndarray:
        return targets.camera_motion(*scene.camera_to_world[-2:])

    return _task(config, "synthetic_camera", "primary", targets.CAMERA, target)


def object_task(config: ConfigDict) -> Task:
    def target(scene: recipe.RayCastScene) -> np.ndarray:
        assert scene.body is not None
        moved = scene.body.positions[-1] - scene.body.positions[-2]
        return targets.object_motion(moved, scene.camera_to_world[-1], config.probe.object_axes)

    return _task(config, "synthetic_object", "residual", targets.OBJECT, target)


def _task(
    config: ConfigDict,
    name: str,
    token: str,
    components: Sequence[str],
    target: Callable[[recipe.RayCastScene], np.ndarray],
) -> Task:
    """Builds a task without balancing: speeds are drawn evenly, so slow clips do not dominate."""
    options, fps = config.probe.synthetic, config.features.fps
    root, frames = Path(config.data.root).expanduser(), max(options.frames, config.data.frames)
    counts = dict(probe=options.clips, test=options.test_clips)

    def example(split: str, index: int) -> Example:
        scene = recipe.draw_scene(split, index, frames, fps)
        return Example(SOURCE, clip_name(split, index), frames - 1, target(scene))

    train = [example("probe", i) for i in range(counts["probe"])]
    test = [example("test", i) for i in range(counts["test"])]
    size = config.features.image_size
    splits = [Clips(root, split, count, frames, size, fps) for split, count in counts.items()]
    problems = [Problem(name, train, test)]
    return Task(name, token, config.data.frames, [Synthetic(splits, SOURCE)], problems, components)
