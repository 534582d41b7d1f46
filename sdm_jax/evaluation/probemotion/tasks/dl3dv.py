"""The DL3DV task, which regresses the camera's motion in real, static scenes."""

import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from sdm_jax.data.sources import dl3dv
from sdm_jax.data.sources.download import in_test
from sdm_jax.data.sources.source import Notes
from sdm_jax.errors import UserError
from sdm_jax.evaluation.probemotion.task import (
    Example,
    Problem,
    Task,
    balance_motion,
    choose_ends,
    require_clips,
)
from sdm_jax.scenes.targets import CAMERA, camera_motion

FRAMES = 5
UNITS = dict(scene="the RMS distance of a scene's cameras from their centroid", raw="COLMAP's own")


def task(config: ConfigDict) -> Task:
    units = config.probe.dl3dv_units
    source, notes = dl3dv.from_config(config), Notes("DL3DV")
    train: list[Example] = []
    test: list[Example] = []
    for scene in tqdm(source.scenes, "Reading poses", unit="scene", delay=5, mininterval=1):
        try:
            targets = scene_targets(scene, config.features.fps, units, notes)
        except UserError as error:
            notes.add("scenes left out as unreadable", str(error))
            continue
        ends = choose_ends(scene.name, targets)
        split = test if in_test(scene.name) else train
        split += [Example(source.name, scene.name, last, targets[last]) for last in ends]
    train, test = balance_motion(train, test)
    problem = Problem("dl3dv", train, test)
    lines = [f"DL3DV: the unit of translations is {UNITS[units]}", *source.notes, *notes.lines()]
    require_clips("dl3dv", problem, lines)
    return Task(
        "dl3dv", "primary", FRAMES, [source], [problem], CAMERA, notes=lines, unit=UNITS[units]
    )


def scene_targets(
    scene: dl3dv.Dl3dvScene, fps: float, units: str, notes: Notes
) -> dict[int, np.ndarray]:
    """Returns the camera's motion [6] for each usable window of a scene, by its last frame.

    Args:
        scene: The scene to read.
        fps: The rate at which its frames are sampled.
        units: The unit of translations, as a key of UNITS.
        notes: The notes to which it adds what was left out, and why.
    """
    footage, poses = scene.read()
    if poses.keys() - footage.files.keys():
        notes.add("scenes that lack some of the images they list", scene.name)
    picked = footage.pick(fps)
    for n in sorted(set(picked) - poses.keys()):
        name = f"{scene.name}/{footage.files[n].name}"
        notes.add("frames without a valid pose, which give no target", name)
    ends = []
    for last in range(FRAMES - 1, len(picked)):
        window = picked[last + 1 - FRAMES : last + 1]
        # An image is shown twice where the next ones are missing.
        if len(set(window)) == FRAMES and set(window[-2:]) <= poses.keys():
            ends.append(last)
    if not ends:
        notes.add(f"scenes left out for lack of {FRAMES} posed frames in a row", scene.name)
        return {}
    centres = np.array([pose[:3, 3] for pose in poses.values()])
    unit = np.linalg.norm(centres.std(axis=0)) if units == "scene" else 1.0
    if not unit:
        notes.add("scenes left out because their camera never moves, so gives no unit", scene.name)
        return {}
    scale = np.array([unit, unit, unit, 1, 1, 1])
    return {t: camera_motion(poses[picked[t - 1]], poses[picked[t]]) / scale for t in ends}
