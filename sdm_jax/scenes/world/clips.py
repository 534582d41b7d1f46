"""Renders natural scenes, to store with their true geometry and motion, or to stream.

Without photographs, a streamed scene is the stored one of its split and index. Only the sensor's
noise and rounding differ.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sdm_jax.labels import Label
from sdm_jax.scenes.streaming import Streamed
from sdm_jax.scenes.synthetic.recipe import SPLITS, label_of
from sdm_jax.scenes.world import layout, raycast, sensor, truth
from sdm_jax.scenes.world.layout import Cameras

PHOTO_FRACTION = 0.5  # the fraction of the textures that come from photographs, if there are any

Stage = Callable[[layout.Layout], layout.Layout] | None


@dataclasses.dataclass(frozen=True)
class WorldClip:
    """A rendered clip of a natural scene, with its ground truth. A mover is a moving object.

    Frames are squashed to a square, as every video is, so their pixels are not square.
    """

    frames: np.ndarray  # uint8 [T, H, W, 3]
    depth: np.ndarray  # float32 [T, H, W], z along the optical axis
    movers: np.ndarray  # uint8 [T, H, W]: the mover at the pixel's centre, from 1, or 0 for none
    camera_to_world: np.ndarray  # [T, 4, 4]; camera x right, y down, z forward; world z up
    intrinsics: np.ndarray  # [T, 3, 3] in pixels; the top left pixel's centre is (0.5, 0.5)
    mover_positions: np.ndarray  # [T, 3, 3]: three movers' centres; NaN for those that are absent
    label: Label

    @property
    def mask(self) -> np.ndarray:
        """The mask bool [T, H, W], which is true on any mover."""
        return self.movers > 0


def render_clip(
    split: str, index: int, frames: int, size: int, photos: Sequence[Path] = (), stage: Stage = None
) -> WorldClip:
    """Renders one natural scene in memory. The result is a pure function of the arguments.

    Args:
        split: One of `SPLITS`.
        index: The clip's number within the split.
        frames: The number of frames.
        size: The height and width of a frame, in pixels.
        photos: Image files to crop textures from. Without any, all textures are generated.
        stage: Any change to make to the sampled layout.
    """
    scene, materials, texture_rng, sensor_rng = _draw(split, index, frames, stage)
    atlas = [_draw_texture(texture_rng, split, photos) for _ in range(raycast.TEXTURES)]
    clean, depth, movers = raycast.render(scene, materials, atlas, size)

    poses, focal = scene.cameras.camera_to_world, scene.cameras.focal_lengths * size
    intrinsics = np.tile([[0, 0, size / 2], [0, 0, size / 2], [0, 0, 1]], (len(poses), 1, 1))
    intrinsics[:, [0, 1], [0, 1]] = focal
    degraded = sensor.degrade(sensor_rng, clean, centre_shifts(scene.cameras) * size)
    return WorldClip(degraded, depth, movers, poses, intrinsics, scene.movers, scene.label)


def _draw(
    split: str, index: int, frames: int, stage: Stage
) -> tuple[layout.Layout, raycast.Materials, np.random.Generator, np.random.Generator]:
    """Samples a layout and its materials, and gives the generators of its textures and sensor."""
    rng = layout.generator(split, index)
    scene = layout.draw_layout(rng, label_of(split, index), frames)
    scene = stage(scene) if stage else scene
    materials = raycast.draw_materials(rng, scene)
    texture_rng, sensor_rng = rng.spawn(2)  # Photographs change the textures, and nothing else.
    return scene, materials, texture_rng, sensor_rng


def _draw_texture(rng: np.random.Generator, split: str, photos: Sequence[Path]) -> np.ndarray:
    if photos and rng.uniform() < PHOTO_FRACTION:
        return raycast.photograph(photos, rng)
    return raycast.dead_leaves(SPLITS.index(split), int(rng.integers(raycast.GENERATED)))


def centre_shifts(cameras: Cameras) -> np.ndarray:
    """Estimates how far the camera's rotation moves each frame's centre.

    The result is [T, 2], in the frame's widths and heights.
    """
    rotations = cameras.camera_to_world[:, :3, :3]
    rates = np.gradient(rotations[:, :, 2], axis=0)
    return np.einsum("ti,tij->tj", rates, rotations[:, :, :2]) * cameras.focal_lengths


@dataclasses.dataclass(frozen=True)
class StreamedWorld(Streamed):
    """Natural scenes, whose textures may be cropped from `photos`."""

    source = "world"
    photos: tuple[Path, ...] = dataclasses.field(default=(), repr=False, compare=False)
    photos_digest: str = ""
    stage: Stage = None  # as in `render_clip`

    @property
    def digest(self) -> str:
        return f"streamed {layout.VERSION} {self.photos_digest}".strip()

    @property
    def texels(self) -> int:
        return self._texture_count * raycast.TEXELS

    def textures(self, split: str) -> np.ndarray:
        return _textures(SPLITS.index(split), self.photos)

    def true_motion(self, row: int) -> np.ndarray:
        return truth.transitions(*self.locate(row), self.length)

    def draw(self, split: str, index: int, times: np.ndarray) -> Any:
        scene, materials, texture_rng, sensor_rng = _draw(split, index, self.length, self.stage)
        chosen = [texture_rng.integers(self._texture_count) for _ in range(raycast.TEXTURES)]
        materials = materials._replace(texture=np.array(chosen, np.int32)[materials.texture])
        surfaces, slips = raycast.surfaces_of(scene), centre_shifts(scene.cameras) * self.side
        flaws = sensor.flaws_of(sensor.draw_sensor(sensor_rng, self.length), slips, sensor_rng)
        views = surfaces._replace(to_own=surfaces.to_own[times], focal=surfaces.focal[times])
        return views, jax.tree.map(lambda x: x[times], flaws), materials

    def pixels(self, scene: Any, textures: jax.Array) -> jax.Array:
        def frame(view: raycast.Surfaces, flaws: sensor.Flaws, materials: Any) -> jax.Array:
            clean = raycast.render_frame(view, materials, textures, self.side)
            return sensor.degrade_on_device(flaws, clean)

        return jax.vmap(frame, (raycast.Surfaces(0, 0, None, None, None), 0, None))(*scene)

    @property
    def _texture_count(self) -> int:
        return raycast.GENERATED * (2 if self.photos_digest else 1)


@functools.lru_cache(2)
def _textures(split: int, photos: tuple[Path, ...]) -> np.ndarray:
    """Returns a split's generated textures and then, if there are photographs, as many crops."""
    found = [raycast.dead_leaves(split, i) for i in range(raycast.GENERATED)]
    rng = np.random.default_rng([split, 3])
    found += [raycast.photograph(photos, rng) for _ in range(raycast.GENERATED) if photos]
    return np.concatenate(found)
