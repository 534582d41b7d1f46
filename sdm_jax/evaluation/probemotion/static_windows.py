"""Finds the windows of a masked video in which the camera is static and an object moves."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from sdm_jax.data.sources.masked import VOID, MaskedVideo
from sdm_jax.data.sources.notes import Notes
from sdm_jax.evaluation.probemotion import background, vggt
from sdm_jax.evaluation.probemotion.background import Step
from sdm_jax.evaluation.probemotion.displacement import displacement, measure
from sdm_jax.video.images import read_image

FRAMES = 4
MAX_STEP = Step(degrees=2.0, distance=0.05)

# Such a function gives the camera's motion between two numbered images, or None if it is unknown.
Steps = Callable[[int, int], Step | None]


def static_windows(
    video: MaskedVideo, fps: float, cameras: Mapping[int, np.ndarray] | None, notes: Notes
) -> dict[int, np.ndarray]:
    """Finds the windows of FRAMES frames that have a static camera and a large, moving object.

    Args:
        video: The video, with its masks of object ids.
        fps: The rate at which its frames are sampled.
        cameras: World-to-camera matrices [3, 4] by image number. Without them, the camera's motion
            is estimated from the background.
        notes: The notes to which it adds what was left out, and why.

    Returns:
        The object's displacement [2] in each such window, by the window's last frame.
    """
    footage = video.footage()
    picked = footage.pick(fps)
    blobs = {}
    for n in picked:
        name = f"{video.name}/{footage.files[n].stem}"
        if (mask := video.mask(footage.files[n])) is None:
            notes.add("frames without a mask, whose windows are left out", name)
            continue
        if (mask == VOID).any():
            notes.add("masks with void pixels, which are neither object nor background", name)
        blobs[n] = measure(mask)
    if len(picked) < FRAMES:
        notes.add(f"videos left out for having under {FRAMES} frames", video.name)
        return {}

    if cameras is None:
        camera_motion = _from_background(video, footage.files)
    else:
        camera_motion = _from_cameras(cameras)
    moving, static = {}, {}
    for last in range(FRAMES - 1, len(picked)):
        window = picked[last + 1 - FRAMES : last + 1]
        if len(set(window)) < FRAMES:
            notes.add("videos with missing images, whose windows are left out", video.name)
        elif (target := displacement([blobs.get(n, {}) for n in window])) is not None:
            moving[last] = target
    for last, target in moving.items():
        times = range(last + 2 - FRAMES, last + 1)
        motions = [camera_motion(picked[t - 1], picked[t]) for t in times]
        if None in motions:
            notes.add("videos with windows left out for lack of a camera estimate", video.name)
        if all(map(is_static, motions)):
            static[last] = target
    if not static:
        cause = "a static camera" if moving else "a large, moving object"
        notes.add(f"videos left out because no window has {cause}", video.name)
    return static


def is_static(step: Step | None) -> bool:
    """Returns whether a camera's motion is known, and below both limits of MAX_STEP."""
    return (
        step is not None and step.degrees < MAX_STEP.degrees and step.distance < MAX_STEP.distance
    )


def _from_cameras(cameras: Mapping[int, np.ndarray]) -> Steps:
    def motion(a: int, b: int) -> Step | None:
        if a not in cameras or b not in cameras:
            return None
        return vggt.motion_between(cameras[a], cameras[b])

    return motion


def _from_background(video: MaskedVideo, files: Mapping[int, Path]) -> Steps:
    @functools.lru_cache(2)
    def grey(n: int) -> np.ndarray:
        return background.shrink(read_image(files[n]))

    @functools.cache
    def motion(a: int, b: int) -> Step | None:
        return background.estimate(grey(a), grey(b), np.array(video.mask(files[a]), bool))

    return motion
