"""Makes ray-cast scenes for Scr4tch, with free cameras, unsteady speeds and one large mover.

SDM's scenes do not suit it: their cameras all face one point and keep one speed, so a frame's
number would give away its pose. Motion here is per frame, whatever the frame rate.
"""

import dataclasses

import numpy as np
from scipy.spatial.transform import Rotation

from sdm_jax.labels import Label
from sdm_jax.scenes.synthetic import raycast, recipe
from sdm_jax.scenes.synthetic.clips import RenderedClip, StreamedSynthetic

VERSION = 1  # Raise it with any change that alters a clip.

CAMERA_DISTANCE = (7.0, 9.0)
# At these elevations, in radians, the image's far edge is 2 to 3 times as deep as its near edge.
CAMERA_ELEVATION = (0.65, 0.9)
CAMERA_TRANSLATION = (
    0.15,
    0.45,
)  # The camera translates this many units a frame, in any direction.
CAMERA_ROTATION_STD = (
    0.005  # The rotation about each axis has this standard deviation, in radians a frame.
)
OBJECT_GROWTH = 1.35  # The moving object is this many times as large as SDM's.
OBJECT_TRANSLATION = (0.2, 0.5)  # It translates this many units a frame.
# A frame's motion along each axis has this standard deviation, as a fraction of the mean speed.
UNSTEADINESS = 0.3


def draw_scene(split: str, index: int, frames: int) -> recipe.RayCastScene:
    """Draws a split's scene number `index`, which depends on nothing but the arguments.

    Every fourth scene has no moving object.
    """
    seed = 2**40 + index * len(recipe.SPLITS) + recipe.SPLITS.index(split)
    rng = np.random.default_rng(seed)
    elevation, azimuth = rng.uniform(*CAMERA_ELEVATION), rng.uniform(0, 2 * np.pi)
    bearing = Rotation.from_euler("yz", [-elevation, azimuth]).apply([1, 0, 0])
    (middle,) = recipe.look_at(recipe.LOOK_AT + rng.uniform(*CAMERA_DISTANCE) * bearing[None])
    cameras = np.tile(middle, (frames, 1, 1))
    cameras[:, :3, 3] += _path(rng, frames, _heading(rng, 1) * rng.uniform(*CAMERA_TRANSLATION))
    rotations = Rotation.from_rotvec(_path(rng, frames, CAMERA_ROTATION_STD * rng.normal(size=3)))
    cameras[:, :3, :3] = middle[:3, :3] @ rotations.as_matrix()

    # One of SDM's scenes supplies the light and the object's appearance.
    borrowed = recipe.draw_scene("probe", seed, 1, 1.0)
    body = borrowed.body
    assert body is not None
    place = recipe.LOOK_AT + np.append(rng.uniform(-1.5, 1.5, 2), 0.5)
    positions = place + _path(rng, frames, _heading(rng, 0.3) * rng.uniform(*OBJECT_TRANSLATION))
    body = dataclasses.replace(body, half_side=OBJECT_GROWTH * body.half_side, positions=positions)
    mover = body if index % 4 else None
    return recipe.RayCastScene(Label.UNLABELLED, cameras, mover, borrowed.light, seed)


@dataclasses.dataclass(frozen=True)
class StreamedScenes(StreamedSynthetic):
    """The scenes of `draw_scene`, rendered when a batch needs them."""

    labelled = False

    @property
    def digest(self) -> str:
        return f"streamed free cameras {VERSION} {self.length}"

    def scene(self, split: str, index: int) -> recipe.RayCastScene:
        return draw_scene(split, index, self.length)


def render_clip(split: str, index: int, frames: int, size: int) -> RenderedClip:
    """Renders the scene of `draw_scene` at `size` pixels, together with its ground truth."""
    scene = draw_scene(split, index, frames)
    positions = scene.body.positions if scene.body else np.full((frames, 3), np.nan)
    images = raycast.render_scene(scene, size)
    return RenderedClip(
        *images, scene.camera_to_world, recipe.intrinsics(size), positions, scene.label
    )


def with_cameras_and_times(
    scene: recipe.RayCastScene, cameras: np.ndarray, times: np.ndarray
) -> recipe.RayCastScene:
    """Returns a scene in which each frame's camera and time are chosen separately.

    Frame i has the camera of frame `cameras[i]`, and the object where it was in frame `times[i]`.
    """
    body = scene.body and dataclasses.replace(scene.body, positions=scene.body.positions[times])
    return dataclasses.replace(scene, camera_to_world=scene.camera_to_world[cameras], body=body)


def _heading(rng: np.random.Generator, vertical: float) -> np.ndarray:
    """Draws a unit vector [3]. A `vertical` below 1 favours horizontal directions."""
    direction = rng.normal(size=3) * [1, 1, vertical]
    return direction / np.linalg.norm(direction)


def _path(rng: np.random.Generator, frames: int, velocity: np.ndarray) -> np.ndarray:
    """Draws an unsteady path with a mean `velocity`, as offsets [frames, 3] from its own mean."""
    velocities = velocity + UNSTEADINESS * np.linalg.norm(velocity) * rng.normal(size=(frames, 3))
    positions = velocities.cumsum(axis=0)
    return positions - positions.mean(axis=0)
