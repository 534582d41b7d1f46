"""Ray-cast scenes for Scr4tch: free cameras, an unsteady pace, and one large mover.

SDM's cameras all face one point and keep one speed, so a frame's number would give its pose.
Steps are per frame, whatever the rate.
"""

import dataclasses

import numpy as np
from scipy.spatial.transform import Rotation

from sdm_jax.data.labels import Label
from sdm_jax.data.synthetic import raycast, recipe
from sdm_jax.data.synthetic.clip_file import RenderedClip

VERSION = 1  # Raise it with any change that alters a clip.

CAMERA_DISTANCE = (7.0, 9.0)
CAMERA_ELEVATION = (0.65, 0.9)  # radians; the far edge is then 2 to 3 times as deep as the near one
CAMERA_STEP = (0.15, 0.45)  # units, in any direction
CAMERA_TURN = 0.005  # radians: the deviation about each axis
OBJECT_GROWTH = 1.35  # over SDM's objects
OBJECT_STEP = (0.2, 0.5)
UNSTEADINESS = 0.3  # each step's deviation along each axis, as a share of the mean step


def draw_scene(split: str, index: int, frames: int) -> recipe.RayCastScene:
    """A pure function of the arguments. Every fourth scene has no mover."""
    seed = 2**40 + index * len(recipe.SPLITS) + recipe.SPLITS.index(split)
    rng = np.random.default_rng(seed)
    elevation, azimuth = rng.uniform(*CAMERA_ELEVATION), rng.uniform(0, 2 * np.pi)
    bearing = Rotation.from_euler("yz", [-elevation, azimuth]).apply([1, 0, 0])
    (middle,) = recipe.look_at(recipe.LOOK_AT + rng.uniform(*CAMERA_DISTANCE) * bearing[None])
    cameras = np.tile(middle, (frames, 1, 1))
    cameras[:, :3, 3] += _path(rng, frames, _heading(rng, 1) * rng.uniform(*CAMERA_STEP))
    turns = Rotation.from_rotvec(_path(rng, frames, CAMERA_TURN * rng.normal(size=3)))
    cameras[:, :3, :3] = middle[:3, :3] @ turns.as_matrix()

    borrowed = recipe.draw_scene("probe", seed, 1, 1.0)  # for its light, and its object's looks
    body = borrowed.body
    assert body is not None
    place = recipe.LOOK_AT + np.append(rng.uniform(-1.5, 1.5, 2), 0.5)
    positions = place + _path(rng, frames, _heading(rng, 0.3) * rng.uniform(*OBJECT_STEP))
    body = dataclasses.replace(body, half_side=OBJECT_GROWTH * body.half_side, positions=positions)
    mover = body if index % 4 else None
    return recipe.RayCastScene(Label.UNLABELLED, cameras, mover, borrowed.light, seed)


def render_clip(split: str, index: int, frames: int, size: int) -> RenderedClip:
    scene = draw_scene(split, index, frames)
    positions = scene.body.positions if scene.body else np.full((frames, 3), np.nan)
    images = raycast.render_scene(scene, size)
    return RenderedClip(
        *images, scene.camera_to_world, recipe.intrinsics(size), positions, scene.label
    )


def at(scene: recipe.RayCastScene, cameras: np.ndarray, times: np.ndarray) -> recipe.RayCastScene:
    """Frame i has camera `cameras[i]`, and the mover where it was at `times[i]`."""
    body = scene.body and dataclasses.replace(scene.body, positions=scene.body.positions[times])
    return dataclasses.replace(scene, camera_to_world=scene.camera_to_world[cameras], body=body)


def _heading(rng: np.random.Generator, vertical: float) -> np.ndarray:
    direction = rng.normal(size=3) * [1, 1, vertical]
    return direction / np.linalg.norm(direction)


def _path(rng: np.random.Generator, frames: int, step: np.ndarray) -> np.ndarray:
    """Offsets [T, 3] from their mean."""
    steps = step + UNSTEADINESS * np.linalg.norm(step) * rng.normal(size=(frames, 3))
    return steps.cumsum(axis=0) - steps.cumsum(axis=0).mean(axis=0)
