"""The windows of a masked video in which the camera rests and an object moves."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from sdm_jax.data.images import read_image
from sdm_jax.data.sources.masked import VOID, MaskedVideo
from sdm_jax.data.sources.notes import Notes
from sdm_jax.evaluation.probemotion import background, vggt
from sdm_jax.evaluation.probemotion.background import Step
from sdm_jax.evaluation.probemotion.displacement import displacement, measure

FRAMES = 4
MAX_STEP = Step(degrees=2.0, distance=0.05)

Steps = Callable[[int, int], Step | None]  # between two images, by number; None if unknown


def static_windows(
    video: MaskedVideo, fps: float, cameras: Mapping[int, np.ndarray] | None, notes: Notes
) -> dict[int, np.ndarray]:
    """Displacements [2] by the window's last frame. Without `cameras`, the background decides."""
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

    steps = _from_background(video, footage.files) if cameras is None else _from_cameras(cameras)
    moving, static = {}, {}
    for last in range(FRAMES - 1, len(picked)):
        window = picked[last + 1 - FRAMES : last + 1]
        if len(set(window)) < FRAMES:
            notes.add("videos with missing images, whose windows are left out", video.name)
        elif (target := displacement([blobs.get(n, {}) for n in window])) is not None:
            moving[last] = target
    for last, target in moving.items():
        found = [steps(picked[t - 1], picked[t]) for t in range(last + 2 - FRAMES, last + 1)]
        if None in found:
            notes.add("videos with windows left out for lack of a camera estimate", video.name)
        if all(map(is_static, found)):
            static[last] = target
    if not static:
        cause = "a static camera" if moving else "a large, moving object"
        notes.add(f"videos left out because no window has {cause}", video.name)
    return static


def is_static(step: Step | None) -> bool:
    return (
        step is not None and step.degrees < MAX_STEP.degrees and step.distance < MAX_STEP.distance
    )


def _from_cameras(cameras: Mapping[int, np.ndarray]) -> Steps:
    def step(a: int, b: int) -> Step | None:
        return vggt.step_between(cameras[a], cameras[b]) if a in cameras and b in cameras else None

    return step


def _from_background(video: MaskedVideo, files: Mapping[int, Path]) -> Steps:
    @functools.lru_cache(2)
    def grey(n: int) -> np.ndarray:
        return background.shrink(read_image(files[n]))

    @functools.cache
    def step(a: int, b: int) -> Step | None:
        return background.estimate(grey(a), grey(b), np.array(video.mask(files[a]), bool))

    return step
