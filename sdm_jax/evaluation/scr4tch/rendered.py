"""Renders a run's test clips: natural scenes if it has `matching` or trained on them, or ray-cast.

Axes: N views, H and W pixels.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from sdm_jax.data.shares import shares
from sdm_jax.scenes.synthetic import raycast, recipe
from sdm_jax.scr4tch import synthetic, world

NATURAL, RAY_CAST = "natural scenes", "ray-cast scenes"
MATCHED_SIZE = 256  # A model that takes frames of any size is tested at this one.


class Clip(NamedTuple):
    """A rendered clip with its true cameras."""

    frames: np.ndarray  # uint8 [N, H, W, 3]
    masks: np.ndarray  # bool [N, H, W], true where something moves
    poses: np.ndarray  # [N, 4, 4]
    focals: np.ndarray  # [N], in image widths
    # This gives the frames and masks that all the cameras would have filmed at one view's time.
    frozen: Callable[[int], tuple[np.ndarray, np.ndarray]]


def name(config: ConfigDict) -> str:
    return NATURAL if _is_natural(config) else RAY_CAST


def clip(config: ConfigDict, split: str, index: int) -> Clip:
    """Renders a split's clip number `index`, with as many frames as the run's clips have."""
    size = MATCHED_SIZE if config.model.matching else config.features.image_size
    if _is_natural(config):
        return _natural(world.Filmed(split, index, config.data.frames, size))
    return _ray_cast(ray_cast_scene(config, split, index), size)


def ray_cast_scene(config: ConfigDict, split: str, index: int) -> recipe.RayCastScene:
    """Cuts a clip from the middle of a scene as long as the stored ones.

    The clips cycle through the frame spacings that training used.
    """
    count = config.data.frames
    length = max(config.data.synthetic.frames, count)
    widest = min(max(config.stages.spacing), (length - 1) // (count - 1))
    times = (1 + index // 4 % widest) * np.arange(count)
    times += (length - 1 - times[-1]) // 2
    return synthetic.with_cameras_and_times(
        synthetic.draw_scene(split, index, length), times, times
    )


def _is_natural(config: ConfigDict) -> bool:
    return config.model.matching or "world" in shares(config)


def _natural(scene: world.Filmed) -> Clip:
    def frozen(time: int) -> tuple[np.ndarray, np.ndarray]:
        still = scene.render(time)
        return still.frames, still.mask

    filmed = scene.render()
    focals = filmed.intrinsics[:, 0, 0] / scene.size
    return Clip(filmed.frames, filmed.mask, filmed.camera_to_world, focals, frozen)


def _ray_cast(scene: recipe.RayCastScene, size: int) -> Clip:
    views = np.arange(len(scene.camera_to_world))
    restaged = functools.partial(synthetic.with_cameras_and_times, scene, views)

    def frozen(time: int) -> tuple[np.ndarray, np.ndarray]:
        frames, _, masks = raycast.render_scene(restaged(np.full_like(views, time)), size)
        return frames, masks

    frames, _, masks = raycast.render_scene(scene, size)
    return Clip(
        frames, masks, scene.camera_to_world, np.full(len(views), recipe.FOCAL_LENGTH), frozen
    )
