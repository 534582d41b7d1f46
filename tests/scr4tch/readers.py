"""Reads a reconstruction's files as other programs do, with none of the code that wrote them."""

import numpy as np
from plyfile import PlyData
from scipy.special import expit

from sdm_jax.scr4tch import geometry
from sdm_jax.scr4tch.rasteriser import Gaussians


def read_ply(path):
    vertices = PlyData.read(path)["vertex"]

    def read(*names):
        return np.column_stack([vertices[x] for x in names])

    return Gaussians(
        read(*"xyz"),
        np.exp(read(*(f"scale_{i}" for i in range(3)))),
        read(*(f"rot_{i}" for i in range(4))),
        expit(vertices["opacity"]),
        0.5 + 0.28209479 * read(*(f"f_dc_{i}" for i in range(3))),
    )


def read_camera(transforms, t):
    frame = transforms["frames"][t]
    pose = np.array(frame["transform_matrix"]) * [1, -1, -1, 1]
    return geometry.camera_of(pose, frame["fl_x"] / transforms["w"])
