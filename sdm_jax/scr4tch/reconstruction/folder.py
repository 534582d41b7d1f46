"""Writes a reconstruction's folder, one window at a time. docs/scr4tch.md lists the files."""

import itertools
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from sdm_jax.reporting.movie import movie
from sdm_jax.scr4tch import poses
from sdm_jax.scr4tch.reconstruction import formats, pictures, windows
from sdm_jax.scr4tch.reconstruction.windows import Window
from sdm_jax.scr4tch.squares import middle_square, square
from sdm_jax.scr4tch.trained import Trained

IMAGES, GAUSSIANS, MASKS, DEPTH = "images", "gaussians", "masks", "depth"


def write_images(folder: Path, frames: Iterable[np.ndarray], size: int) -> np.ndarray:
    """Saves each frame's central square as a JPEG.

    Returns:
        The squares at the model's size, as a uint8 array [T, size, size, 3] that is kept on disk.
    """
    (folder / IMAGES).mkdir()
    with tempfile.TemporaryFile(dir=folder) as file:
        for t, frame in enumerate(tqdm(frames, "Reading", unit="frame", mininterval=1)):
            Image.fromarray(middle_square(frame)).save(folder / _image_name(t), quality=95)
            file.write(square(frame, size).tobytes())
        file.flush()
        return np.memmap(file, np.uint8, "r").reshape(-1, size, size, 3)


def write_scene(folder: Path, model: Trained, video: np.ndarray, fps: float) -> None:
    """Reconstructs a video, and writes every file of the folder other than the images.

    Args:
        folder: The folder that `write_images` has written to.
        model: The model to run.
        video: The frames that `write_images` returned.
        fps: The rate of those frames.
    """
    for name in (GAUSSIANS, MASKS, DEPTH):
        (folder / name).mkdir()
    path, focals = [], []
    joined = windows.join(model, video)
    most_motion = next(joined)  # The grid will show the window with the most motion.
    with (
        movie(folder / "novel_views.mp4", fps) as show,
        tqdm(None, "Reconstructing", len(video), unit="frame", mininterval=1) as bar,
    ):
        for window in itertools.chain([most_motion], joined):
            for view in window.new:
                _write_view(folder, model, window, view)
                seconds = (window.start + view) / fps
                show(pictures.page(model, window.frames[view], window.scene, view, seconds))
                path.append(window.poses[view])
                focals.append(window.scene.cameras.focal[view])
                bar.update()
            most_motion = max(most_motion, window, key=lambda x: float(x.scene.masks.sum()))

    cells = pictures.camera_by_time(model, most_motion.scene)
    pictures.grid(most_motion.frames, cells, most_motion.start).save(folder / "grid.png")
    centres = np.array(path)[:, :3, 3]
    (folder / "trajectory.png").write_bytes(pictures.trajectory({"camera": centres}))
    with Image.open(folder / _image_name(0)) as first:
        names = [_image_name(t) for t in range(len(video))]
        cameras = formats.transforms(names, np.array(path), np.array(focals), first.width, fps)
    (folder / "transforms.json").write_bytes(cameras)


def _write_view(folder: Path, model: Trained, window: Window, view: int) -> None:
    """Writes one view's Gaussians, motion mask and depth."""
    name, scene = f"{window.start + view:06d}", window.scene
    (folder / GAUSSIANS / f"{name}.ply").write_bytes(formats.ply(window.gaussians(view)))
    Image.fromarray(pictures.to_bytes(scene.masks[view])).save(folder / MASKS / f"{name}.png")
    seen = model.render(scene, view, poses.matrices(scene.cameras)[view])
    np.save(folder / DEPTH / name, np.where(seen.alpha > 0.5, window.scale * seen.depth, 0))


def _image_name(t: int) -> str:
    return f"{IMAGES}/{t:06d}.jpg"
