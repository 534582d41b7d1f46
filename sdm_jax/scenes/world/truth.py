"""Computes the true motion in a natural scene, in units that a video alone can show.

Axes: T frames, S = T - 1 transitions, H and W pixels, M movers.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.spatial.transform import Rotation

from sdm_jax.scenes.synthetic.recipe import label_of
from sdm_jax.scenes.world import layout, raycast

SIZE = 32  # Depth and areas are measured on frames of this many pixels a side.
MIN_VISIBLE_AREA = 0.01  # A mover that covers less of either frame has no ground truth.


class Geometry(NamedTuple):
    """What is needed of a scene to compute its true camera and object motion."""

    camera_to_world: np.ndarray  # [T, 4, 4]
    focal_lengths: np.ndarray  # [T, 2], in the frame's widths and in its heights
    distance: np.ndarray  # [T], the median depth of what does not move
    mover_positions: np.ndarray  # [T, M, 3]
    mover_areas: np.ndarray  # [T, M], as fractions of the frame

    @classmethod
    def of(cls, scene: layout.Layout, depth: np.ndarray, movers: np.ndarray) -> Self:
        """Measures a scene, given the depth and movers from `raycast.depth_and_movers`."""
        areas = (movers[..., None] == np.arange(1, layout.MAX_MOVERS + 1)).mean(axis=(1, 2))
        distances = []
        for frame_depth, frame_movers in zip(depth, movers, strict=True):
            # If movers fill the frame, their own depth has to do.
            static = frame_depth if frame_movers.all() else frame_depth[frame_movers == 0]
            distances.append(np.median(static))
        return cls(*scene.cameras, np.array(distances), scene.movers, areas)

    def frames(self, which: slice) -> "Geometry":
        """Returns the geometry of a slice of the frames."""
        return Geometry(*(field[which] for field in self))


def geometry(split: str, index: int, frames: int) -> Geometry:
    """Returns the geometry of the clip that `render_clip` would render, at far less cost."""
    label = label_of(split, index)
    scene = layout.draw_layout(layout.generator(split, index), label, frames)
    return Geometry.of(scene, *raycast.depth_and_movers(scene, SIZE))


def transitions(split: str, index: int, frames: int) -> np.ndarray:
    """Returns a clip's `camera_motion` and then its `object_motion`, [S, 9]."""
    clip = geometry(split, index, frames)
    return np.hstack([camera_motion(clip), object_motion(clip)])


def displacements(clip: Geometry, depth: np.ndarray) -> np.ndarray:
    """Returns how far the camera's motion has moved each pixel of each later frame.

    Args:
        clip: The clip's geometry.
        depth: The depth of its frames, [T, H, W] with H = W.

    Returns:
        Displacements [S, H * W, 2], right and down, in the frame's widths and heights.
    """
    size, focal = depth.shape[-1], clip.focal_lengths[:, None]
    pixels = (np.indices((size, size))[::-1].reshape(2, -1).T + 0.5) / size - 0.5
    points = np.insert(pixels / focal[1:], 2, 1, axis=-1) * depth[1:].reshape(-1, size**2, 1)
    relative_poses = np.linalg.solve(clip.camera_to_world[:-1], clip.camera_to_world[1:])
    before = points @ relative_poses[:, :3, :3].swapaxes(1, 2) + relative_poses[:, None, :3, 3]
    return pixels - focal[:-1] * before[..., :2] / before[..., 2:].clip(1e-3)


def camera_motion(clip: Geometry) -> np.ndarray:
    """Returns the camera's translation and rotation in each transition, as [S, 6].

    The columns are the translation right, down and forward, then the yaw, pitch and roll in
    degrees. Both are in the earlier frame's axes. The translation is divided by the distance to the
    scene, and a zoom counts as the forward translation that magnifies as much.
    """
    relative_poses = np.linalg.solve(clip.camera_to_world[:-1], clip.camera_to_world[1:])
    translations = relative_poses[:, :3, 3] / clip.distance[:-1, None]
    translations[:, 2] += np.diff(np.log(clip.focal_lengths[:, 0]))
    angles = Rotation.from_matrix(relative_poses[:, :3, :3]).as_euler("YXZ", degrees=True)
    return np.hstack([translations, angles])


def object_motion(clip: Geometry) -> np.ndarray:
    """Returns the translation [S, 3] of the largest mover, as the later camera sees it.

    The columns are right, down and forward. Right and down are in units of the frame's longer side,
    and forward is relative to the mover's distance. They are 0 in a scene with no mover, and NaN
    where the movers are hardly in view.
    """
    areas = np.minimum(clip.mover_areas[:-1], clip.mover_areas[1:])
    if np.isnan(clip.mover_positions).all():
        return np.zeros((len(areas), 3))
    rows, largest, later = np.arange(len(areas)), areas.argmax(axis=1), clip.camera_to_world[1:]

    def in_later_camera(positions: np.ndarray) -> np.ndarray:
        offsets = positions[rows, largest] - later[:, :3, 3]
        return np.einsum("si,sij->sj", offsets, later[:, :3, :3])

    before = in_later_camera(clip.mover_positions[:-1])
    after = in_later_camera(clip.mover_positions[1:])
    depths = np.stack([before[:, 2:], after[:, 2:]]).clip(1e-3)
    focal = clip.focal_lengths[1:].min(axis=1, keepdims=True)
    sideways = focal * (after[:, :2] / depths[1] - before[:, :2] / depths[0])
    translations = np.hstack([sideways, np.log(depths[1] / depths[0])])
    seen = (areas.max(axis=1) >= MIN_VISIBLE_AREA) & (depths.min(axis=0)[:, 0] > 0.1)
    return np.where(seen[:, None], translations, np.nan)
