"""Reconstructs a video of any length in windows, and joins them into one world.

Each window starts on the last frame of the one before it. The world has the first camera's axes and
the first window's scale.

Axes: T frames of a video, N frames of a window, H and W pixels.
"""

import dataclasses
import functools
import statistics
from collections.abc import Iterator

import jax
import numpy as np
from scipy.spatial.transform import Rotation

from sdm_jax.scr4tch import geometry
from sdm_jax.scr4tch.cues import Estimate
from sdm_jax.scr4tch.matching.matched import Matched
from sdm_jax.scr4tch.rasteriser import DILATION, Gaussians
from sdm_jax.scr4tch.scene import Scene
from sdm_jax.scr4tch.trained import Trained

# A window's scale is clipped to this range, since it drifts by a factor at every join and float32
# must hold the result.
SCALES = (1e-3, 1e3)
STRETCH = 48  # A model with `matching` adjusts the cameras of up to this many steps together.


@dataclasses.dataclass(frozen=True)
class Window:
    """One clip of a video, with its scene and that scene's place in the world."""

    start: int  # the index of its first frame in the video
    frames: np.ndarray  # uint8 [N, H, W, 3]
    scene: Scene  # the reconstruction, in the window's own axes
    estimate: Estimate | None = None  # what matching has found, for a model with `matching`
    lost: tuple[int, ...] = ()  # the views that could not be matched to the one before
    scale: float = 1.0  # the length in the world of one unit of the scene
    anchor: np.ndarray = dataclasses.field(default_factory=lambda: np.eye(4))  # its first pose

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

    def widened(self, view: int) -> Gaussians:
        """Returns `gaussians`, each as wide as the rasteriser draws it from its own context.

        The rasteriser adds part of a pixel. A viewer whose pixels are smaller would show gaps.
        """
        own, depth = self.gaussians(view), self.scale * self.scene.depth
        pixel = depth.reshape(-1, 1) / (self.scene.cameras.focal[view] * depth.shape[-1])
        return own._replace(scales=(own.scales**2 + DILATION * pixel**2) ** 0.5)

    @functools.cached_property
    def _scaled_poses(self) -> np.ndarray:
        scaled = geometry.poses_of(self.scene.cameras)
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
    last, last_depth = None, np.ones(())
    for window in _unplaced(model, video):
        # Within a stretch, two windows' estimates have the same depth for the frame that they
        # share, so joining them by it loses nothing.
        depth = 1 / window.estimate.disparity if window.estimate else np.asarray(window.scene.depth)
        if last is not None:
            scale = float(np.clip(last.scale * np.median(last_depth / depth[0]), *SCALES))
            window = dataclasses.replace(window, scale=scale, anchor=last.poses[-1])
        last, last_depth = window, depth[-1]
        yield window


def _unplaced(model: Trained, video: np.ndarray) -> Iterator[Window]:
    """Yields each window in its own axes. A model with `matching` matches many together."""
    steps, focals = model.config.data.frames - 1, list[float]()
    if not model.config.model.matching:
        for clip in _overlapping(len(video), steps):
            frames = np.asarray(video[clip])
            yield Window(clip.start, frames, model.infer(frames))
        return
    for stretch in _overlapping(len(video), STRETCH // steps * steps):
        frames = np.asarray(video[stretch])
        matched = Matched.of(frames, steps + 1, statistics.median(focals) if focals else None)
        focals.append(matched.bundle.focal)
        for clip in _overlapping(len(stretch), steps):
            estimate = matched.estimate(clip, model.model.views(len(clip))[0])
            scene = model.infer(frames[clip], estimate=estimate)
            lost = tuple(view for view, t in enumerate(clip[:-1], 1) if matched.lost[t])
            yield Window(stretch[clip.start], frames[clip], scene, estimate, lost)


def _overlapping(frames: int, steps: int) -> list[range]:
    """Cuts a video's frames into runs of up to `steps` + 1, each starting where the last ended."""
    return [range(frames)[start : start + steps + 1] for start in range(0, frames - 1, steps)]


def trajectory(model: Trained, video: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each frame's pose [T, 4, 4], and its focal length [T] in image widths."""
    path, focals = [], []
    for window in join(model, video):
        for view in window.new:
            path.append(window.poses[view])
            focals.append(window.scene.cameras.focal[view])
    return np.array(path), np.array(focals)
