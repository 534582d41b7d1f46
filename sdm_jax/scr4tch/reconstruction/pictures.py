"""Draws pictures of a reconstruction. Axes: N views, T frames, H and W pixels."""

import io
from collections.abc import Mapping

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from PIL import Image
from scipy.spatial.transform import Rotation

from sdm_jax.reporting import maps
from sdm_jax.reporting.page import BLUE, GREY
from sdm_jax.scr4tch import geometry
from sdm_jax.scr4tch.rasteriser import Rendered
from sdm_jax.scr4tch.scene import Scene
from sdm_jax.scr4tch.trained import Trained

COLOURS = (BLUE, GREY, "C1", "C2", "C3", "C4", "C5", "C6")
ORBIT = 0.06  # The novel view's camera moves on a circle of this radius, in median depths.
ORBIT_SECONDS = 3.0  # It goes round once in this time.


def camera_by_time(model: Trained, scene: Scene) -> np.ndarray:
    """Renders images [N, N, H, W, 3]. Row i has view i's time, and column j has view j's camera."""
    cameras = geometry.poses_of(scene.cameras)
    return np.array([[model.draw(scene, i, x) for x in cameras] for i in range(len(cameras))])


def grid(frames: np.ndarray, cells: np.ndarray, start: int = 0) -> Image.Image:
    """Lays out the `cells` of `camera_by_time` under the input frames, numbered from `start`."""
    rows = {f"time {start + i}": list(to_bytes(row)) for i, row in enumerate(cells)}
    columns = [f"camera {start + j}" for j in range(len(cells))]
    title = "Down a column only what moves should change"
    return maps.grid(title, columns, {"input": list(frames)} | rows, _cell(cells[0, 0]))


def page(
    model: Trained, frame: np.ndarray, scene: Scene, view: int, seconds: float, own: Rendered
) -> Image.Image:
    """Draws one frame of the movie, for the view that is `seconds` into the video.

    It shows the input, its `own` render, one from a camera that circles it, its mask and its depth.
    """
    pose = geometry.poses_of(scene.cameras)[view]
    angle = 2 * np.pi * seconds / ORBIT_SECONDS
    right, down = ORBIT * np.cos(angle), ORBIT * np.sin(angle)
    inwards = Rotation.from_rotvec([down, -right, 0]).as_matrix()
    circling = geometry.compose(inwards, np.median(scene.depth) * np.array([right, down, 0]))
    nearest = np.percentile(scene.depth, 1)
    nearness = np.where(own.alpha > 0.5, nearest / np.maximum(own.depth, 1e-6), 0)
    cells = {
        "input": frame,
        "render": to_bytes(own.over(scene.backdrop)),
        "novel view": to_bytes(model.draw(scene, view, pose @ circling)),
        "moving": to_bytes(scene.masks[view]),
        "nearness": matplotlib.colormaps["magma"](nearness, bytes=True)[..., :3],
    }
    return maps.grid("", list(cells), {f"{seconds:.2f} s": list(cells.values())}, _cell(nearness))


@matplotlib.style.context(["default", {"font.size": 9}])
def trajectory(paths: Mapping[str, np.ndarray]) -> bytes:
    """Plots up to eight camera paths from above and from behind, and returns a PNG.

    `paths` maps each label to camera centres [T, 3] in the first camera's axes. A dot marks the
    start of a path.
    """
    figure = Figure((8, 3.6), layout="constrained")
    planes = [("From above", 0, 2, 1), ("From behind", 0, 1, -1)]
    for axes, (title, across, up, sign) in zip(figure.subplots(1, 2), planes, strict=True):
        for (label, path), colour in zip(paths.items(), COLOURS, strict=False):
            axes.plot(
                path[:, across], sign * path[:, up], "o-", markevery=[0], c=colour, label=label
            )
        axes.set(title=title, xlabel="right", ylabel="forward" if up == 2 else "up")
        axes.set_aspect("equal", "datalim")
    axes.legend(frameon=False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()


def _cell(image: np.ndarray) -> tuple[int, int]:
    """Returns the even width and height at which an image [H, W, ...] is shown."""
    sides = np.array(image.shape[1::-1])
    width, height = 2 * (sides * max(1, maps.CELL / sides.max()) / 2).round().astype(int)
    return width, height


def to_bytes(image: ArrayLike) -> np.ndarray:
    """Converts an image whose values run from 0 to 1 to uint8."""
    return np.round(255 * np.clip(image, 0, 1)).astype(np.uint8)
