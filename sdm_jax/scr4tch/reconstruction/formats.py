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
    images: Sequence[str], poses: np.ndarray, focals: np.ndarray, side: int, fps: float
) -> bytes:
    """Encodes cameras as nerfstudio's transforms.json.

    Args:
        images: The path of each of T images, relative to the file.
        poses: The camera-to-world matrices with OpenCV's axes, [T, 4, 4].
        focals: The focal lengths in image widths, [T].
        side: The side of the square images, in pixels.
        fps: The frame rate, which gives each frame its time.
    """
    frames = [
        dict(
            file_path=image,
            time=t / fps,
            fl_x=float(focal) * side,
            fl_y=float(focal) * side,
            transform_matrix=(pose @ OPENGL).tolist(),
        )
        for t, (image, pose, focal) in enumerate(zip(images, poses, focals, strict=True))
    ]
    camera = dict(camera_model="OPENCV", w=side, h=side, cx=side / 2, cy=side / 2)
    return json.dumps(dict(format=FORMAT_VERSION, **camera, frames=frames), indent=1).encode()
