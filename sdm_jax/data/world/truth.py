"""The true motion in a natural scene, in units that a video alone can show.

Axes: T frames, S = T - 1 transitions, H and W pixels, M movers.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.spatial.transform import Rotation

from sdm_jax.data.synthetic.recipe import label_of
from sdm_jax.data.world import layout, raycast

SIZE = 32  # pixels, at which depth and areas are measured
VISIBLE = 0.01  # A mover that covers less of either frame has no truth.


class Geometry(NamedTuple):
    camera_to_world: np.ndarray  # [T, 4, 4]
    focal_lengths: np.ndarray  # [T, 2], in the frame's widths and in its heights
    distance: np.ndarray  # [T], the median depth of what does not move
    mover_positions: np.ndarray  # [T, M, 3]
    mover_areas: np.ndarray  # [T, M], as shares of the frame

    @classmethod
    def of(cls, scene: layout.Layout, depth: np.ndarray, movers: np.ndarray) -> Self:
        """From what `raycast.depth_and_movers` gives for the scene."""
        areas = (movers[..., None] == np.arange(1, layout.MAX_MOVERS + 1)).mean(axis=(1, 2))
        still = (z if x.all() else z[x == 0] for z, x in zip(depth, movers, strict=True))
        return cls(*scene.cameras, np.array(list(map(np.median, still))), scene.movers, areas)

    def frames(self, which: slice) -> "Geometry":
        return Geometry(*(field[which] for field in self))


def geometry(split: str, index: int, frames: int) -> Geometry:
    """That of `render_clip`, at a small part of its cost."""
    label = label_of(split, index)
    scene = layout.draw_layout(layout.generator(split, index), label, frames)
    return Geometry.of(scene, *raycast.depth_and_movers(scene, SIZE))


def displacements(clip: Geometry, depth: np.ndarray) -> np.ndarray:
    """[S, H * W, 2]: how far the camera has moved each pixel of each later frame, in frames."""
    size, focal = depth.shape[-1], clip.focal_lengths[:, None]
    pixels = (np.indices((size, size))[::-1].reshape(2, -1).T + 0.5) / size - 0.5
    points = np.insert(pixels / focal[1:], 2, 1, axis=-1) * depth[1:].reshape(-1, size**2, 1)
    moves = np.linalg.solve(clip.camera_to_world[:-1], clip.camera_to_world[1:])
    before = points @ moves[:, :3, :3].swapaxes(1, 2) + moves[:, None, :3, 3]
    return pixels - focal[:-1] * before[..., :2] / before[..., 2:].clip(1e-3)


def camera_motion(clip: Geometry) -> np.ndarray:
    """[S, 6]: the step right, down and forward, then the yaw, pitch and roll in degrees.

    Both are in the earlier frame's axes. The step is over the distance to the scene, and a zoom
    counts as the step forward that magnifies as much.
    """
    moves = np.linalg.solve(clip.camera_to_world[:-1], clip.camera_to_world[1:])
    steps = moves[:, :3, 3] / clip.distance[:-1, None]
    steps[:, 2] += np.diff(np.log(clip.focal_lengths[:, 0]))
    return np.hstack([steps, Rotation.from_matrix(moves[:, :3, :3]).as_euler("YXZ", degrees=True)])


def object_motion(clip: Geometry) -> np.ndarray:
    """[S, 3]: the step right, down and forward of the largest mover, as the later camera sees it.

    Right and down are in the frame's longer sides, and forward is over the mover's distance. They
    are 0 in a scene with no mover, and NaN where the movers are hardly in view.
    """
    areas = np.minimum(clip.mover_areas[:-1], clip.mover_areas[1:])
    if np.isnan(clip.mover_positions).all():
        return np.zeros((len(areas), 3))
    rows, largest, later = np.arange(len(areas)), areas.argmax(axis=1), clip.camera_to_world[1:]
    before, after = (
        np.einsum("si,sij->sj", x[rows, largest] - later[:, :3, 3], later[:, :3, :3])
        for x in (clip.mover_positions[:-1], clip.mover_positions[1:])
    )
    depths = np.stack([before[:, 2:], after[:, 2:]]).clip(1e-3)
    focal = clip.focal_lengths[1:].min(axis=1, keepdims=True)
    aside = focal * (after[:, :2] / depths[1] - before[:, :2] / depths[0])
    steps = np.hstack([aside, np.log(depths[1] / depths[0])])
    seen = (areas.max(axis=1) >= VISIBLE) & (depths.min(axis=0)[:, 0] > 0.1)
    return np.where(seen[:, None], steps, np.nan)
