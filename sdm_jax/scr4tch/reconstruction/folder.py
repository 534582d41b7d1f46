"""Writes a reconstruction's folder, one window at a time. docs/scr4tch.md lists the files."""

import itertools
import json
import logging
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import scipy.special
from numpy.typing import ArrayLike
from PIL import Image
from tqdm import tqdm

from sdm_jax.reporting.maps import movie
from sdm_jax.scr4tch import geometry
from sdm_jax.scr4tch.framing import Framing
from sdm_jax.scr4tch.rasteriser import Gaussians, Rendered
from sdm_jax.scr4tch.reconstruction import pictures, viewer, windows
from sdm_jax.scr4tch.reconstruction.windows import Window
from sdm_jax.scr4tch.trained import Trained

FORMAT_VERSION = 1  # of transforms.json
HARMONIC = 0.5 / np.sqrt(np.pi)  # This is the value of the spherical harmonic of degree 0.
PROPERTIES = (
    "x y z nx ny nz f_dc_0 f_dc_1 f_dc_2 opacity scale_0 scale_1 scale_2 rot_0 rot_1 rot_2 rot_3"
)

IMAGES, GAUSSIANS, MASKS, DEPTH = "images", "gaussians", "masks", "depth"
PAGE = "scene.html"
# nerfstudio divides by the spread of the centres, so a camera that stays put drifts by this much.
DRIFT = 1e-6
PLOTTED_SHOTS = 8  # The plot of the cameras' paths shows this many of the longest shots.

log = logging.getLogger(__name__)


def write_images(folder: Path, frames: Iterable[np.ndarray], framing: Framing) -> np.ndarray:
    """Saves as a JPEG the part of each frame that a model sees.

    Returns:
        The frames as `Framing` gives them to a model, in a uint8 array [T, H, W, 3] on the disk.
    """
    (folder / IMAGES).mkdir()
    with tempfile.TemporaryFile(dir=folder) as file:
        for t, frame in enumerate(tqdm(frames, "Reading", unit="frame", mininterval=1)):
            Image.fromarray(framing.crop(frame)).save(folder / _image_name(t), quality=95)
            file.write((framed := framing(frame)).tobytes())
        file.flush()
        return np.memmap(file, np.uint8, "r").reshape(-1, *framed.shape)


def size(model: Trained, video: np.ndarray) -> int:
    """Returns roughly how many bytes `write_scene` writes. Nearly all are in the Gaussians."""
    pixels = len(video) * model.images(video[:1])[..., 0].size
    return 4 * pixels * (model.model.contexts * len(PROPERTIES.split()) + 2)


def write_scene(
    folder: Path, model: Trained, video: np.ndarray, fps: float, cuts: Sequence[int] = ()
) -> None:
    """Reconstructs a video, and writes every file of the folder other than the images.

    Args:
        folder: The folder that `write_images` has written to.
        model: The model to run.
        video: The frames that `write_images` returned.
        fps: The rate of those frames.
        cuts: The frames, other than the first, that begin a shot. Each shot has its own world.
    """
    for name in (GAUSSIANS, MASKS, DEPTH):
        (folder / name).mkdir()
    shots = [range(*x) for x in itertools.pairwise([0, *cuts, len(video)])]
    path, focals, lost, recording = [], [], [], viewer.Recording(fps)
    most_motion: tuple[float, int, Window] | None = None  # The grid will show this window.
    views = tqdm(
        _views(model, video, shots), "Reconstructing", len(video), unit="frame", mininterval=1
    )
    with movie(folder / "novel_views.mp4", fps) as show:
        for t, (window, view) in enumerate(views):
            scene = window.scene
            seen = model.render(scene, view, geometry.poses_of(scene.cameras)[view])
            _write_view(folder, f"{t:06d}", model, window, view, seen)
            show(pictures.page(model, window.frames[view], scene, view, t / fps, seen))
            recording.add(window, view, model.model.views(len(window.frames))[0])
            path.append(window.poses[view])
            focals.append(scene.cameras.focal[view])
            lost += [t] * (view in window.lost)
            if most_motion is None or scene.masks.sum() > most_motion[0]:
                most_motion = scene.masks.sum(), t - view, window

    assert most_motion
    _, start, window = most_motion
    cells = pictures.camera_by_time(model, window.scene)
    pictures.grid(window.frames, cells, start).save(folder / "grid.png")
    try:
        page = recording.page()
    except Exception as error:  # viser starts a server, which can fail in many ways.
        log.warning("%s is left out, because viser failed (%r). The rest is whole.", PAGE, error)
    else:
        (folder / PAGE).write_text(page, "utf-8")
    _write_cameras(folder, np.array(path), np.array(focals), shots, fps)
    if recording.frames < len(video):
        log.info(
            "%s is full after %d frames. The other files have them all.", PAGE, recording.frames
        )
    if lost:
        log.warning(
            "%d frames, the first at %.2f s, could not be matched to the one before, so the camera "
            "stands still there. They may be blank, blurred, or too far apart for this --fps.",
            len(lost),
            lost[0] / fps,
        )


def _views(model: Trained, video: np.ndarray, shots: list[range]) -> Iterator[tuple[Window, int]]:
    """Yields the window of each frame of a video, and the frame's view in it."""
    for shot in shots:
        # A shot of one frame is reconstructed as a fixed camera that films it twice.
        frames = video[shot.start : shot.stop] if len(shot) > 1 else video[[shot.start] * 2]
        views = ((window, view) for window in windows.join(model, frames) for view in window.new)
        yield from itertools.islice(views, len(shot))


def _write_view(
    folder: Path, name: str, model: Trained, window: Window, view: int, seen: Rendered
) -> None:
    """Writes one view's Gaussians, its motion mask, and the depth of its render."""
    gaussians = window.widened(view) if model.model.matching else window.gaussians(view)
    (folder / GAUSSIANS / f"{name}.ply").write_bytes(_ply(gaussians))
    mask = pictures.to_bytes(window.scene.masks[view])
    Image.fromarray(mask).save(folder / MASKS / f"{name}.png")
    np.save(folder / DEPTH / name, np.where(seen.alpha > 0.5, window.scale * seen.depth, 0))


def _write_cameras(
    folder: Path, path: np.ndarray, focals: np.ndarray, shots: list[range], fps: float
) -> None:
    """Plots the paths, and writes nerfstudio's cameras: of all frames, and of each shot if many."""
    longest = sorted(sorted(range(len(shots)), key=lambda i: -len(shots[i]))[:PLOTTED_SHOTS])
    plot = pictures.trajectory({f"shot {i}": path[shots[i], :3, 3] for i in longest})
    (folder / "trajectory.png").write_bytes(plot)
    with Image.open(folder / _image_name(0)) as first:
        width, height = first.size
    for shot in shots:
        if np.ptp(path[shot, :3, 3], axis=0).max() < DRIFT:
            path[shot, 0, 3] += np.linspace(0, DRIFT, len(shot))
    frames = [
        dict(
            file_path=_image_name(t),
            time=t / fps,
            shot=number,
            fl_x=float(focals[t]) * width,
            fl_y=float(focals[t]) * width,
            transform_matrix=(path[t] @ geometry.OPENGL).tolist(),
        )
        for number, shot in enumerate(shots)
        for t in shot
    ]
    camera = dict(camera_model="OPENCV", w=width, h=height, cx=width / 2, cy=height / 2)
    files = {f"shot_{i:03d}.json": shot for i, shot in enumerate(shots) if len(shots) > 1}
    for name, shown in (files | {"transforms.json": range(len(path))}).items():
        content = dict(format=FORMAT_VERSION, **camera, frames=[frames[t] for t in shown])
        (folder / name).write_text(json.dumps(content, indent=1))


def _ply(gaussians: Gaussians) -> bytes:
    """Encodes Gaussians as the binary PLY file of 3D Gaussian Splatting.

    Colours are stored as spherical harmonics of degree 0, opacities as logits, scales as logarithms
    and rotations as wxyz quaternions.
    """
    columns: list[ArrayLike] = [
        gaussians.means,
        np.zeros_like(gaussians.means),
        (gaussians.colours - 0.5) / HARMONIC,
        scipy.special.logit(np.clip(gaussians.opacities, 1e-6, 1 - 1e-6)),
        np.log(gaussians.scales),
        gaussians.quaternions,
    ]
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"element vertex {len(gaussians.means)}",
        *(f"property float {name}" for name in PROPERTIES.split()),
        "end_header\n",
    ]
    return "\n".join(header).encode() + np.column_stack(columns).astype("<f4").tobytes()


def _image_name(t: int) -> str:
    return f"{IMAGES}/{t:06d}.jpg"
