"""Makes Scr4tch's rendered scenes: ray-cast ones, and those of docs/scenes.md with square pixels.

SDM's ray-cast scenes do not suit it: their cameras all face one point and keep one speed, so a
frame's number would give away its pose. Ours have free cameras, unsteady speeds and one large
mover. Their motion is per frame, whatever the frame rate.
"""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np
from ml_collections import ConfigDict
from scipy.spatial.transform import Rotation

from sdm_jax.data.sources.source import Source, Video, clip_name, fingerprint
from sdm_jax.labels import Label
from sdm_jax.scenes.streaming import Streamed
from sdm_jax.scenes.synthetic import raycast, recipe
from sdm_jax.scenes.synthetic.raycast import RenderedClip, StreamedSynthetic
from sdm_jax.scenes.world import clips, layout
from sdm_jax.scenes.world.clips import StreamedWorld, WorldClip
from sdm_jax.scenes.world.layout import Cameras

VERSION = 1  # Raise it with any change that alters a clip.

CAMERA_DISTANCE = (7.0, 9.0)
# At these elevations, in radians, the image's far edge is 2 to 3 times as deep as its near edge.
CAMERA_ELEVATION = (0.65, 0.9)
CAMERA_TRANSLATION = (0.15, 0.45)  # The camera translates this far in a frame, in any direction.
CAMERA_ROTATION_STD = 0.005  # about each axis, in radians a frame
OBJECT_GROWTH = 1.35  # The moving object is this many times as large as SDM's.
OBJECT_TRANSLATION = (0.2, 0.5)  # It translates this many units a frame.
# A frame's motion along each axis has this standard deviation, as a fraction of the mean speed.
UNSTEADINESS = 0.3

SIMPLE_VIEWPOINT = np.array([4.0, 0.0, 7.0])  # The cameras of simple scenes are around this offset.
SIMPLE_CAMERA_STD = 0.4  # Each is this far from it along each axis.
SIMPLE_TRANSLATION = (0.6, 0.9)  # Their object translates this many units a frame.
SIMPLE_TEXTURE = 0  # This seeds the ground that they all share.


def kind(simple: bool) -> str:
    """Returns the name by which stores and runs tell the two kinds of ray-cast scene apart."""
    return "simple scenes" if simple else "free cameras"


def draw_scene(split: str, index: int, frames: int, simple: bool = False) -> recipe.RayCastScene:
    """Draws a split's scene number `index`, which depends on nothing but the arguments.

    Every fourth scene has no moving object, unless the scenes are `simple`.
    """
    if simple:
        return _draw_simple_scene(split, index, frames)
    seed = 2**40 + index * len(recipe.SPLITS) + recipe.SPLITS.index(split)
    rng = np.random.default_rng(seed)
    elevation, azimuth = rng.uniform(*CAMERA_ELEVATION), rng.uniform(0, 2 * np.pi)
    bearing = Rotation.from_euler("yz", [-elevation, azimuth]).apply([1, 0, 0])
    (middle,) = recipe.look_at(recipe.LOOK_AT + rng.uniform(*CAMERA_DISTANCE) * bearing[None])
    cameras = np.tile(middle, (frames, 1, 1))
    cameras[:, :3, 3] += _path(rng, frames, _heading(rng, 1) * rng.uniform(*CAMERA_TRANSLATION))
    rotations = Rotation.from_rotvec(_path(rng, frames, CAMERA_ROTATION_STD * rng.normal(size=3)))
    cameras[:, :3, :3] = middle[:3, :3] @ rotations.as_matrix()

    place = recipe.LOOK_AT + np.append(rng.uniform(-1.5, 1.5, 2), 0.5)
    positions = place + _path(rng, frames, _heading(rng, 0.3) * rng.uniform(*OBJECT_TRANSLATION))
    body, light = _object(seed, positions)
    return recipe.RayCastScene(Label.UNLABELLED, cameras, body if index % 4 else None, light, seed)


def _draw_simple_scene(split: str, index: int, frames: int) -> recipe.RayCastScene:
    """Draws a scene in which a new object crosses the same ground, on a straight line.

    Each frame's camera is drawn by itself, so only the object can tell the frames' order.
    """
    seed = 2**41 + index * len(recipe.SPLITS) + recipe.SPLITS.index(split)
    rng = np.random.default_rng(seed)
    cameras = recipe.look_at(np.tile(recipe.LOOK_AT + SIMPLE_VIEWPOINT, (frames, 1)))
    cameras[:, :3, 3] += SIMPLE_CAMERA_STD * rng.normal(size=(frames, 3))
    velocity = _heading(rng, 0) * rng.uniform(*SIMPLE_TRANSLATION)
    place = recipe.LOOK_AT + np.append(rng.uniform(-0.7, 0.7, 2), 0.5)
    body, light = _object(seed, place + np.outer(np.arange(frames) - (frames - 1) / 2, velocity))
    return recipe.RayCastScene(Label.UNLABELLED, cameras, body, light, SIMPLE_TEXTURE)


@dataclasses.dataclass(frozen=True)
class StreamedScenes(StreamedSynthetic):
    """The scenes of `draw_scene`, rendered when a batch needs them."""

    labelled = False
    simple: bool = False

    @property
    def digest(self) -> str:
        return f"streamed {kind(self.simple)} {VERSION} {self.length}"

    def scene(self, split: str, index: int) -> recipe.RayCastScene:
        return draw_scene(split, index, self.length, self.simple)


def render_clip(
    split: str, index: int, frames: int, size: int, simple: bool = False
) -> RenderedClip:
    """Renders the scene of `draw_scene` at `size` pixels, together with its ground truth."""
    return raycast.render_scene(draw_scene(split, index, frames, simple), size)


def render_natural(
    split: str, index: int, frames: int, size: int, time: int | None = None
) -> WorldClip:
    """Renders a natural scene, with its objects held at one frame's `time` if that is given.

    A camera has the same exposure and noise at every time.
    """
    return clips.render_clip(split, index, frames, size, stage=lambda x: _restaged(x, time))


def _restaged(scene: layout.Layout, time: int | None = None) -> layout.Layout:
    """Extends the frame to a square, and holds the objects where they are at any `time`."""
    poses, focal_lengths = scene.cameras
    times = np.arange(len(poses)) if time is None else np.full(len(poses), time)
    square = focal_lengths.min(axis=1, keepdims=True).repeat(2, axis=1)
    solids = [
        x._replace(rotations=x.rotations[times], positions=x.positions[times]) for x in scene.solids
    ]
    return dataclasses.replace(
        scene, cameras=Cameras(poses, square), solids=solids, movers=scene.movers[times]
    )


@dataclasses.dataclass(frozen=True)
class StreamedNatural(StreamedWorld):
    """The scenes of `render_natural`, rendered when a batch needs them."""

    labelled = False
    stage: clips.Stage = _restaged

    @property
    def digest(self) -> str:
        return f"streamed square pixels {layout.VERSION} {self.length}"


def _object(seed: int, positions: np.ndarray) -> tuple[recipe.Body, np.ndarray]:
    """Returns the object of one of SDM's scenes, enlarged and on a new path, and its light."""
    scene = recipe.draw_scene("probe", seed, 1, 1.0)
    assert scene.body is not None
    half_side = OBJECT_GROWTH * scene.body.half_side
    return dataclasses.replace(scene.body, half_side=half_side, positions=positions), scene.light


def _heading(rng: np.random.Generator, vertical: float) -> np.ndarray:
    """Draws a unit vector [3]. A `vertical` below 1 favours horizontal directions."""
    return recipe.unit(rng.normal(size=3) * [1, 1, vertical])


def _path(rng: np.random.Generator, frames: int, velocity: np.ndarray) -> np.ndarray:
    """Draws an unsteady path with a mean `velocity`, as offsets [frames, 3] from its own mean."""
    velocities = velocity + UNSTEADINESS * np.linalg.norm(velocity) * rng.normal(size=(frames, 3))
    positions = velocities.cumsum(axis=0)
    return positions - positions.mean(axis=0)


class RenderedSource(Source):
    """The clips of `world` or `synthetic`. Extraction renders them, and stores no geometry."""

    def __init__(self, name: str, config: ConfigDict) -> None:
        options, self._simple = config.data[name], config.data.simple_scenes
        self.name, self.typical_frames = name, options.frames
        self._counts = dict(train=options.clips, validation=options.validation_clips)
        natural, ray_cast = ("square pixels", layout.VERSION), (kind(self._simple), VERSION)
        self._identity = *(natural if name == "world" else ray_cast), options.frames

    @property
    def stamp(self) -> str:
        return fingerprint(*self._identity, self._counts)

    def videos(self) -> list[Video]:
        return [
            Video(
                name=clip_name(split, index),
                fingerprint=fingerprint(*self._identity, split, index),
                frames=functools.partial(self._frames, split, index),
                held_out=split != "train",
            )
            for split, count in self._counts.items()
            for index in range(count)
        ]

    def streamed(self, config: ConfigDict) -> Streamed:
        length = max(self.typical_frames, config.data.frames)
        if self.name == "world":
            return StreamedNatural.of(config, length)
        return StreamedScenes.of(config, length, simple=self._simple)

    def _frames(self, split: str, index: int, fps: float, size: int) -> Iterator[np.ndarray]:
        if self.name == "world":
            return iter(render_natural(split, index, self.typical_frames, size).frames)
        return iter(render_clip(split, index, self.typical_frames, size, self._simple).frames)
