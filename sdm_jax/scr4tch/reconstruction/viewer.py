"""Records a reconstruction as one web page, in which viser plays it in 3D without a server.

Each shot shows its static background from all its frames at once, the camera's path, and at each
time the camera and whatever moves. Axes: G Gaussians, h and w pixels.
"""

import contextlib
import io
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.spatial.transform import Rotation

from sdm_jax.scr4tch.rasteriser import Gaussians
from sdm_jax.scr4tch.reconstruction.windows import Window

MAX_FRAMES, MAX_GAUSSIANS = 600, 2_000_000  # The page ends before it would pass either.
SAME_DEPTH = 1.5  # A point is already there if an earlier context saw it within this factor.
CAMERA_SIZE = 0.04  # A camera is drawn this large, in median depths.
ORANGE = (255, 120, 0)


class _Context(NamedTuple):
    """A frame whose static Gaussians are in the background."""

    pose: np.ndarray  # [4, 4]
    focal: float  # in pixels
    depth: np.ndarray  # [h, w], and infinite where something moves

    def shows(self, points: np.ndarray) -> np.ndarray:
        """Returns which of the world's points [G, 3] this frame shows on a static surface."""
        seen, size = (
            (points - self.pose[:3, 3]) @ self.pose[:3, :3],
            np.array(self.depth.shape[::-1]),
        )
        z = seen[:, 2].clip(1e-9)
        pixels = self.focal * seen[:, :2] / z[:, None] + size / 2
        x, y = pixels.clip(0, size - 1).astype(int).T
        inside = ((pixels >= 0) & (pixels < size)).all(axis=1)
        return inside & (z < SAME_DEPTH * self.depth[y, x]) & (SAME_DEPTH * z > self.depth[y, x])


class _Shot(NamedTuple):
    contexts: list[_Context]
    background: list[Gaussians]
    poses: list[np.ndarray]  # one for each frame, as in `movers`
    movers: list[Gaussians]


class Recording:
    """Collects the frames of a reconstruction, in order, for `page`."""

    def __init__(self, fps: float) -> None:
        self._fps, self._gaussians = fps, 0
        self._shots: list[_Shot] = []
        self.frames = 0  # how many the page holds

    def add(self, window: Window, view: int, contexts: np.ndarray) -> None:
        """Adds one view of a window, unless the page is full. Its `contexts` gave the Gaussians."""
        if self.frames >= MAX_FRAMES or self._gaussians >= MAX_GAUSSIANS:
            return
        if window.start + view == 0:
            self._shots.append(_Shot([], [], [], []))
        shot, scene, k = self._shots[-1], window.scene, np.abs(contexts - view).argmin()
        depth, moving = window.scale * scene.depth[k], scene.masks[contexts[k]] > 0.5
        focal = float(scene.cameras.focal[view]) * depth.shape[1]
        own = _select(window.widened(view), slice(k * depth.size, (k + 1) * depth.size))
        # One context's Gaussians stand in for those of all the contexts, which overlap.
        own = own._replace(opacities=1 - (1 - own.opacities) ** len(contexts))
        if view in contexts:
            new = np.flatnonzero(~moving)
            for earlier in reversed(shot.contexts):
                new = new[~earlier.shows(np.asarray(own.means)[new])]
            shot.background.append(_select(own, new))
            shot.contexts.append(
                _Context(window.poses[view], focal, np.where(moving, np.inf, depth))
            )
            self._gaussians += len(new)
        shot.poses.append(window.poses[view])
        shot.movers.append(_select(own, moving.ravel()))
        self._gaussians += int(moving.sum())
        self.frames += 1

    def page(self) -> str:
        """Returns the page, which holds its viewer and its data."""
        import viser  # It is slow to import.

        # viser records only through a server, which prints its address. Nothing connects to it.
        with contextlib.redirect_stdout(io.StringIO()):
            server = viser.ViserServer("127.0.0.1", port=0, verbose=False)
            try:
                return self._record(server)
            finally:
                server.stop()

    def _record(self, server: Any) -> str:
        distance = _distance(self._shots[0])
        server.scene.set_up_direction("-y")
        server.initial_camera.position = distance * np.array([0.08, -0.08, -0.3])
        server.initial_camera.look_at, server.initial_camera.up = (0, 0, distance), (0, -1, 0)
        server.initial_camera.fov = np.radians(45)
        nodes = [_add_shot(server.scene, f"/shot {i}", x) for i, x in enumerate(self._shots)]
        recorder = server.get_scene_serializer()
        for shot, times in nodes:
            shot.visible = True
            for time in times:
                time.visible = True
                recorder.insert_sleep(1 / self._fps)
                time.visible = False
            shot.visible = False
        return recorder.as_html(dark_mode=True)


def _add_shot(scene: Any, name: str, shot: _Shot) -> tuple[Any, list[Any]]:
    """Adds a shot to viser's scene, hidden. Returns its node, and the node of each of its times."""
    node = scene.add_frame(name, show_axes=False, visible=False)
    _add_gaussians(
        scene, f"{name}/background", jax.tree.map(lambda *x: np.concatenate(x), *shot.background)
    )
    centres, size = np.array(shot.poses)[:, :3, 3], CAMERA_SIZE * _distance(shot)
    thin = dict(thickness=2, thickness_units="screen")
    scene.add_line_segments(
        f"{name}/path", np.stack([centres[:-1], centres[1:]], axis=1), ORANGE, **thin
    )
    (height, width), times = shot.contexts[0].depth.shape, []
    lens = 2 * np.arctan(height / 2 / shot.contexts[0].focal), width / height
    for t, (pose, movers) in enumerate(zip(shot.poses, shot.movers, strict=True)):
        times.append(scene.add_frame(f"{name}/{t}", show_axes=False, visible=False))
        place = dict(
            wxyz=Rotation.from_matrix(pose[:3, :3]).as_quat(scalar_first=True), position=pose[:3, 3]
        )
        scene.add_camera_frustum(
            f"{name}/{t}/camera", *lens, scale=size, color=ORANGE, **place, **thin
        )
        _add_gaussians(scene, f"{name}/{t}/moving", movers)
    return node, times


def _add_gaussians(scene: Any, name: str, gaussians: Gaussians) -> None:
    means, scales, quaternions, opacities, colours = map(np.asarray, gaussians)
    if len(means):
        axes = Rotation.from_quat(quaternions, scalar_first=True).as_matrix() * scales[:, None]
        scene.add_gaussian_splats(
            name, means, axes @ axes.mT, colours.clip(0, 1), opacities[:, None]
        )


def _distance(shot: _Shot) -> float:
    """Returns the median depth of the background in a shot's first frame, or 1 if it has none."""
    depth = shot.contexts[0].depth
    return float(np.median(depth[np.isfinite(depth)])) if np.isfinite(depth).any() else 1.0


def _select(gaussians: Gaussians, index: Any) -> Gaussians:
    return jax.tree.map(lambda x: x[index], gaussians)
