"""Encodes files that other programs read: 3D Gaussian Splatting's PLY and nerfstudio's cameras."""

import json
from collections.abc import Sequence

import numpy as np
import scipy.special
from numpy.typing import ArrayLike

from sdm_jax.scr4tch.poses import OPENGL
from sdm_jax.scr4tch.rasteriser import Gaussians

FORMAT_VERSION = 1
HARMONIC = 0.5 / np.sqrt(np.pi)  # This is the value of the spherical harmonic of degree 0.
PROPERTIES = (
    "x y z nx ny nz f_dc_0 f_dc_1 f_dc_2 opacity scale_0 scale_1 scale_2 rot_0 rot_1 rot_2 rot_3"
)


def ply(gaussians: Gaussians) -> bytes:
    """Encodes Gaussians as a binary PLY file.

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


def transforms(
    images: Sequence[str],
    poses: np.ndarray,
    focals: np.ndarray,
    side: int,
    fps: float,
    height: int | None = None,
    first: int = 0,
    shots: np.ndarray | None = None,
) -> bytes:
    """Encodes cameras as nerfstudio's transforms.json.

    Args:
        images: The path of each of T images, relative to the file.
        poses: The camera-to-world matrices with OpenCV's axes, [T, 4, 4].
        focals: The focal lengths in image widths, [T].
        side: The width of the images, in pixels.
        fps: The frame rate, which gives each frame its time.
        height: The height of the images, unless they are square.
        first: The number in the video of the first image.
        shots: The number of each image's shot, [T]. The default is 0 for all.
    """
    frames = [
        dict(
            file_path=image,
            time=(first + t) / fps,
            shot=0 if shots is None else int(shots[t]),
            fl_x=float(focal) * side,
            fl_y=float(focal) * side,
            transform_matrix=(pose @ OPENGL).tolist(),
        )
        for t, (image, pose, focal) in enumerate(zip(images, poses, focals, strict=True))
    ]
    height = height or side
    camera = dict(camera_model="OPENCV", w=side, h=height, cx=side / 2, cy=height / 2)
    return json.dumps(dict(format=FORMAT_VERSION, **camera, frames=frames), indent=1).encode()
