"""The tasks that regress camera and object motion in rendered scenes.

In each scene both the camera and an object move, and training has not seen its textures. Each
function builds the task of what is `moving`: "camera" or "object". Only Kubric's are the paper's.
"""

from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from sdm_jax.data.sources.kubric import Rendered, scenes_of
from sdm_jax.data.sources.procedural import Synthetic, World
from sdm_jax.data.sources.source import clip_name
from sdm_jax.errors import AbsentError
from sdm_jax.evaluation.probemotion.task import Example, Problem, Task, balance_motion
from sdm_jax.scenes import targets
from sdm_jax.scenes.folders import Clips, WorldClips
from sdm_jax.scenes.kubric import output
from sdm_jax.scenes.synthetic import recipe
from sdm_jax.scenes.world import truth
from sdm_jax.sdm.run_readouts import ROTATIONS, TRANSLATIONS
from sdm_jax.video.sizes import longer_side

KUBRIC_SOURCE, SYNTHETIC_SOURCE, WORLD_SOURCE = "kubric_probe", "synthetic_probes", "world_probes"
KUBRIC_FRAMES = 4
TOKENS = dict(camera="primary", object="residual")
COMPONENTS = dict(camera=targets.CAMERA, object=targets.OBJECT)


def kubric(config: ConfigDict, moving: str) -> Task:
    scenes = scenes_of(config, recipe.PROBE_SPLITS)
    if scenes.frames < KUBRIC_FRAMES or not all(scenes.counts.values()):
        raise AbsentError(
            f"config.probe.kubric: the task needs training and test scenes of {KUBRIC_FRAMES} "
            "frames or more. Raise its counts or config.data.kubric.frames, and run `sdm render`."
        )
    if missing := scenes.missing():
        raise AbsentError(
            f"{scenes.folder}: lacks {len(missing):,} of the probe's Kubric scenes. Run `make "
            "kubric` once, and then `sdm render` with this config and kubric in config.data.mix. "
            f"It writes probe/ and test/ there: {output.LAYOUT}."
        )

    def example(split: str, index: int) -> Example:
        motion = output.read_metadata(scenes.path(split, index)).motion
        target = _target(config, moving, motion.camera_to_world, motion.object_positions[0])
        return Example(KUBRIC_SOURCE, clip_name(split, index), scenes.frames - 1, target)

    splits = [[example(split, i) for i in range(count)] for split, count in scenes.counts.items()]
    train, test = balance_motion(*splits)
    name, notes = f"kubric_{moving}", [*scenes.stand_ins()]
    sources, problems = [Rendered(scenes, KUBRIC_SOURCE)], [Problem(name, train, test)]
    return Task(
        name, TOKENS[moving], KUBRIC_FRAMES, sources, problems, COMPONENTS[moving], notes=notes
    )


def synthetic(config: ConfigDict, moving: str) -> Task:
    """Builds a task without balancing: speeds are drawn evenly, so slow clips do not dominate."""
    options, fps = config.probe.synthetic, config.features.fps
    root, frames = Path(config.data.root).expanduser(), max(options.frames, config.data.frames)
    counts = dict(probe=options.clips, test=options.test_clips)

    def example(split: str, index: int) -> Example:
        scene = recipe.draw_scene(split, index, frames, fps)
        assert scene.body is not None
        target = _target(config, moving, scene.camera_to_world, scene.body.positions)
        return Example(SYNTHETIC_SOURCE, clip_name(split, index), frames - 1, target)

    train, test = ([example(split, i) for i in range(count)] for split, count in counts.items())
    name, size = f"synthetic_{moving}", longer_side(config.features.image_size)
    splits = [Clips(root, split, count, frames, size, fps) for split, count in counts.items()]
    sources, problems = [Synthetic(splits, SYNTHETIC_SOURCE)], [Problem(name, train, test)]
    return Task(name, TOKENS[moving], config.data.frames, sources, problems, COMPONENTS[moving])


def world(config: ConfigDict, moving: str) -> Task:
    options, frames = config.probe.world, config.data.frames
    if not options.clips:
        raise AbsentError("config.probe.world.clips: is 0. Give a number of scenes, such as 1024.")
    motion = truth.camera_motion if moving == "camera" else truth.object_motion
    components = (*TRANSLATIONS, *ROTATIONS) if moving == "camera" else TRANSLATIONS

    def examples(split: str, count: int) -> list[Example]:
        found = [motion(truth.geometry(split, i, frames))[-1] for i in range(count)]
        known = (i for i, target in enumerate(found) if np.isfinite(target).all())
        return [Example(WORLD_SOURCE, clip_name(split, i), frames - 1, found[i]) for i in known]

    counts = dict(probe=options.clips, test=options.test_clips)
    train, test = (examples(split, count) for split, count in counts.items())
    name, root, features = f"world_{moving}", Path(config.data.root).expanduser(), config.features
    splits = [
        WorldClips(root, split, count, frames, longer_side(features.image_size), features.fps)
        for split, count in counts.items()
    ]
    sources, problems = [World(splits, WORLD_SOURCE)], [Problem(name, train, test)]
    notes = ["Targets are those of the table of `sdm embed`. Movers out of view are left out."]
    return Task(name, TOKENS[moving], frames, sources, problems, components, notes=notes)


def _target(
    config: ConfigDict, moving: str, cameras: np.ndarray, positions: np.ndarray
) -> np.ndarray:
    """Returns the last transition's motion, from cameras [T, 4, 4] and the object's path [T, 3]."""
    if moving == "camera":
        return targets.camera_motion(*cameras[-2:])
    moved = positions[-1] - positions[-2]
    return targets.object_motion(moved, cameras[-1], config.probe.object_axes)
