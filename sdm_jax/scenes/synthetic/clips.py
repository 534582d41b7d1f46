"""Renders ray-cast clips, to store or to stream. Both give the same pixels for an index."""

import dataclasses
from typing import Any

import jax
import numpy as np

from sdm_jax.labels import Label
from sdm_jax.scenes import targets
from sdm_jax.scenes.streaming import Streamed, unpacked
from sdm_jax.scenes.synthetic import raycast, recipe


@dataclasses.dataclass(frozen=True)
class RenderedClip:
    """A ray-cast clip of T frames, with its true depth, object mask, cameras and object path."""

    frames: np.ndarray  # uint8 [T, H, W, 3]
    depth: np.ndarray  # float32 [T, H, W], z along the optical axis
    mask: np.ndarray  # bool [T, H, W], true where the pixel's centre is on the object
    camera_to_world: np.ndarray  # [T, 4, 4]; camera x right, y down, z forward; world z up
    intrinsics: np.ndarray  # [3, 3] in pixels; the top left pixel's centre is (0.5, 0.5)
    object_positions: np.ndarray  # [T, 3] in the world; NaN in a static scene, which has no object
    label: Label


def render_clip(split: str, index: int, frames: int, size: int, fps: float) -> RenderedClip:
    """Renders one ray-cast clip in memory. The result is a pure function of the arguments.

    Args:
        split: One of `SPLITS`.
        index: The clip's number within the split.
        frames: The number of frames.
        size: The height and width of a frame, in pixels.
        fps: The number of frames per second of the scene's time.
    """
    scene = recipe.draw_scene(split, index, frames, fps)
    positions = np.full((frames, 3), np.nan) if scene.body is None else scene.body.positions
    images = raycast.render_scene(scene, size)
    return RenderedClip(
        *images, scene.camera_to_world, recipe.intrinsics(size), positions, scene.label
    )


@dataclasses.dataclass(frozen=True)
class StreamedSynthetic(Streamed):
    source = "synthetic"

    @property
    def digest(self) -> str:
        return f"streamed {recipe.VERSION}"

    def scene(self, split: str, index: int) -> recipe.RayCastScene:
        return recipe.draw_scene(split, index, self.length, self.fps)

    def draw(self, split: str, index: int, times: np.ndarray) -> Any:
        cameras, pattern, body = raycast.arrays_of(self.scene(split, index))
        return cameras[times], pattern, body._replace(positions=body.positions[times])

    def pixels(self, scene: Any, textures: jax.Array) -> jax.Array:
        cameras, pattern, body = scene
        return unpacked(raycast.render_arrays(cameras, pattern, body, self.size)[0])

    def true_motion(self, row: int) -> np.ndarray | None:
        scene = self.scene(*self.locate(row))
        if scene.body is None:
            return None
        return targets.transitions(scene.camera_to_world, scene.body.positions)
