"""A video of any length, as windows that share their end frames and are joined into one world.

The world has the first camera's axes and the first window's scale.
Axes: T frames of a video, N of a window, H and W pixels, G Gaussians.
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

SCALES = (1e-3, 1e3)  # Scale drifts by a factor at every join, and float32 must hold the result.


@dataclasses.dataclass(frozen=True)
class Window:
    start: int
    frames: np.ndarray  # uint8 [N, H, W, 3]
    scene: Scene  # in its own axes
    scale: float  # the world's length of its unit
    anchor: np.ndarray  # [4, 4]: its first camera, in the world

    @property
    def new(self) -> range:
        """The views that no earlier window has."""
        return range(1 if self.start else 0, len(self.frames))

    @functools.cached_property
    def poses(self) -> np.ndarray:
        """In the world, [N, 4, 4]."""
        return self._to_world @ self._scaled_poses

    def gaussians(self, view: int) -> Gaussians:
        """In the world, at one view's time."""
        own = jax.tree.map(lambda x: x[view], self.scene.gaussians)
        turn = Rotation.from_matrix(self._to_world[:3, :3])
        turned = turn * Rotation.from_quat(own.quaternions, scalar_first=True)
        return own._replace(
            means=turn.apply(self.scale * own.means) + self._to_world[:3, 3],
            scales=self.scale * own.scales,
            quaternions=turned.as_quat(scalar_first=True),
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
    """Of uint8 [T, H, W, 3]. The shared frame gives each window its place and, by depth, its scale.

    That frame is a context of both windows, since contexts include the first view and the last.
    """
    length, last = model.config.data.frames, None
    for start in range(0, len(video) - 1, length - 1):
        frames = np.asarray(video[start : start + length])
        scene, scale, anchor = model.infer(frames), 1.0, np.eye(4)
        if last is not None:
            ratio = float(np.median(last.scene.depth[-1] / scene.depth[0]))
            scale, anchor = float(np.clip(last.scale * ratio, *SCALES)), last.poses[-1]
        yield (last := Window(start, frames, scene, scale, anchor))


def trajectory(model: Trained, video: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each frame's pose [T, 4, 4] and focal length [T], in image widths."""
    views = [(x.poses[i], x.scene.cameras.focal[i]) for x in join(model, video) for i in x.new]
    return np.array([pose for pose, _ in views]), np.array([focal for _, focal in views])
