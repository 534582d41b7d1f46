"""Reconstructs a video of any length in windows, and joins them into one world.

Each window starts on the last frame of the one before it. The world has the first camera's axes and
the first window's scale.

Axes: T frames of a video, N frames of a window, H and W pixels.
"""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import numpy as np
from scipy.spatial.transform import Rotation

from sdm_jax.scr4tch import poses
from sdm_jax.scr4tch.rasteriser import Gaussians
from sdm_jax.scr4tch.scene import Scene
from sdm_jax.scr4tch.trained import Trained

# A window's scale is clipped to this range, since it drifts by a factor at every join and float32
# must hold the result.
SCALES = (1e-3, 1e3)


@dataclasses.dataclass(frozen=True)
class Window:
    """One clip of a video, with its scene and that scene's place in the world."""

    start: int  # the index of its first frame in the video
    frames: np.ndarray  # uint8 [N, H, W, 3]
    scene: Scene  # the reconstruction, in the window's own axes
    scale: float  # the length in the world of one unit of the scene
    anchor: np.ndarray  # [4, 4]: the pose of its first camera in the world

    @property
    def new(self) -> range:
        """The views that no earlier window has."""
        return range(1 if self.start else 0, len(self.frames))

    @functools.cached_property
    def poses(self) -> np.ndarray:
        """The pose of each view's camera in the world, [N, 4, 4]."""
        return self._to_world @ self._scaled_poses

    def gaussians(self, view: int) -> Gaussians:
        """Returns the Gaussians at one view's time, in world coordinates."""
        own = jax.tree.map(lambda x: x[view], self.scene.gaussians)
        rotation = Rotation.from_matrix(self._to_world[:3, :3])
        rotated = rotation * Rotation.from_quat(own.quaternions, scalar_first=True)
        return own._replace(
            means=rotation.apply(self.scale * own.means) + self._to_world[:3, 3],
            scales=self.scale * own.scales,
            quaternions=rotated.as_quat(scalar_first=True),
        )

    @functools.cached_property
    def _scaled_poses(self) -> np.ndarray:
        scaled = poses.matrices(self.scene.cameras)
        scaled[:, :3, 3] *= self.scale
        return scaled

    @functools.cached_property
    def _to_world(self) -> np.ndarray:
        return self.anchor @ np.linalg.inv(self._scaled_poses[0])


def join(model: Trained, video: np.ndarray) -> Iterator[Window]:
    """Yields the reconstructed windows of a uint8 video [T, H, W, 3], each placed in the world.

    The frame that a window shares with the one before gives it its place and, by its depth, its
    scale. That frame is a context of both, since contexts include the first view and the last.
    """
    length, last = model.config.data.frames, None
    for start in range(0, len(video) - 1, length - 1):
        frames = np.asarray(video[start : start + length])
        scene, scale, anchor = model.infer(frames), 1.0, np.eye(4)
        if last is not None:
            ratio = float(np.median(last.scene.depth[-1] / scene.depth[0]))
            scale, anchor = float(np.clip(last.scale * ratio, *SCALES)), last.poses[-1]
        last = Window(start, frames, scene, scale, anchor)
        yield last


def trajectory(model: Trained, video: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each frame's pose [T, 4, 4], and its focal length [T] in image widths."""
    path, focals = [], []
    for window in join(model, video):
        for view in window.new:
            path.append(window.poses[view])
            focals.append(window.scene.cameras.focal[view])
    return np.array(path), np.array(focals)
