"""Reads camera estimates that were made elsewhere and saved in VGGT's convention."""

import zipfile
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from sdm_jax.errors import UserError
from sdm_jax.evaluation.probemotion.background import Step


def read_cameras(path: Path) -> dict[int, np.ndarray]:
    """Reads world-to-camera matrices [3, 4] in OpenCV axes, by the number in each image's name."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            numbers, cameras = arrays["frames"].astype(int), arrays["extrinsic"].astype(float)
        if cameras.shape not in ((numbers.size, 3, 4), (1, numbers.size, 3, 4)):
            raise ValueError(f"{numbers.size} frames, but extrinsic is {list(cameras.shape)}")
        cameras = cameras.reshape(-1, 3, 4)
        if not (
            np.isfinite(cameras).all() and (abs(np.linalg.det(cameras[..., :3]) - 1) < 0.1).all()
        ):
            raise ValueError("extrinsic holds a matrix that is no pose")
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{path}: cannot be read as cameras ({error}). Save `extrinsic` [S, 3, 4] and the "
            "images' numbers `frames` [S] with numpy.savez."
        ) from error
    return dict(zip(numbers.ravel().tolist(), cameras, strict=True))


def motion_between(earlier: np.ndarray, later: np.ndarray) -> Step:
    """Returns the size of the motion between two world-to-camera matrices [3, 4]."""
    rotation = Rotation.from_matrix(later[:, :3] @ earlier[:, :3].T)
    centres = [-camera[:, 3] @ camera[:, :3] for camera in (earlier, later)]
    distance = np.linalg.norm(centres[1] - centres[0])
    return Step(float(np.degrees(rotation.magnitude())), float(distance))
