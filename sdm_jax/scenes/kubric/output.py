"""Reads one scene's folder in Kubric's standard layout, and converts its poses to ours and back.

Kubric's cameras have OpenGL axes, and its quaternions are (w, x, y, z). Axes: T frames, K objects.
"""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from sdm_jax.errors import UserError
from sdm_jax.labels import Label
from sdm_jax.video import images
from sdm_jax.video.reading import pick_by_time
from sdm_jax.video.sizes import Size

# A pose that varies by less than this, in world units or roughly in radians, counts as still. It is
# not 0, because objects at rest in a simulation tremble.
STILL = 1e-3

_FLIP = np.array([1.0, -1.0, -1.0])  # It converts OpenGL's axes to OpenCV's, and back.

METADATA = "metadata.json"
LAYOUT = f"a folder per scene, with {METADATA} and rgba_00000.png, rgba_00001.png and so on"


@dataclasses.dataclass(frozen=True)
class Motion:
    """The poses of a scene's camera and objects in every frame, in our conventions."""

    fps: float
    camera_to_world: np.ndarray  # [T, 4, 4]; camera x right, y down, z forward; world z up
    object_positions: np.ndarray  # [K, T, 3] in the world
    object_rotations: np.ndarray  # [K, T, 3, 3], from their own axes to the world's

    @classmethod
    def from_kubric(
        cls,
        fps: float,
        camera_positions: ArrayLike,
        camera_quaternions: ArrayLike,
        object_positions: ArrayLike,
        object_quaternions: ArrayLike,
    ) -> "Motion":
        """Converts poses from Kubric's conventions. Any of the arrays may be flattened.

        Args:
            fps: The scene's frame rate.
            camera_positions: The camera's positions, [T, 3].
            camera_quaternions: The camera's rotations, [T, 4].
            object_positions: The objects' positions, [K, T, 3].
            object_quaternions: The objects' rotations, [K, T, 4].

        Raises:
            ValueError: If the arrays do not fit together, or the rate or a position is invalid.
        """
        places = np.asarray(camera_positions, float).reshape(-1, 3)
        positions = np.asarray(object_positions, float).reshape(-1, len(places), 3)
        if not 0 < fps < np.inf:
            raise ValueError(f"the frame rate is {fps}")
        if not (np.isfinite(places).all() and np.isfinite(positions).all()):
            raise ValueError("a position is not a number")
        cameras = np.tile(np.eye(4), (len(places), 1, 1))
        cameras[:, :3, :3] = _matrices(camera_quaternions).reshape(len(places), 3, 3) * _FLIP
        cameras[:, :3, 3] = places
        rotations = _matrices(object_quaternions).reshape(*positions.shape, 3)
        return cls(fps, cameras, positions, rotations)

    @property
    def times(self) -> np.ndarray:
        """The time of each frame [T], in seconds."""
        return np.arange(len(self.camera_to_world)) / self.fps

    @property
    def label(self) -> Label:
        """The kind of clip, judged from which poses change. If none does, it is a static scene."""
        if _is_still(self.object_positions, 1) and _is_still(self.object_rotations, 1):
            return Label.STATIC_SCENE
        return Label.STATIC_CAMERA if _is_still(self.camera_to_world, 0) else Label.UNLABELLED


def camera_to_kubric(camera_to_world: np.ndarray) -> dict[str, np.ndarray]:
    """Returns Kubric's `positions` [T, 3] and `quaternions` [T, 4] for cameras [T, 4, 4]."""
    quaternions = to_quaternions(camera_to_world[:, :3, :3] * _FLIP)
    return dict(positions=camera_to_world[:, :3, 3], quaternions=quaternions)


def to_quaternions(rotations: np.ndarray) -> np.ndarray:
    """Converts rotation matrices [..., 3, 3] to quaternions [..., 4] in Kubric's order."""
    return Rotation.from_matrix(rotations).as_quat(scalar_first=True)


def _matrices(quaternions: ArrayLike) -> np.ndarray:
    rows = np.asarray(quaternions, float).reshape(-1, 4)
    return Rotation.from_quat(rows, scalar_first=True).as_matrix() if len(rows) else np.empty(0)


def _is_still(values: np.ndarray, time_axis: int) -> bool:
    return bool((np.ptp(values, axis=time_axis) < STILL).all())


class Metadata(NamedTuple):
    motion: Motion
    splits: frozenset[str]  # the splits that the scene's flags name, for it and for its assets


def read_metadata(folder: Path) -> Metadata:
    """Reads a scene's motion and splits from the metadata.json in its folder."""
    path, advice = folder / METADATA, "Delete the scene's folder, and render it again."
    try:
        content = json.loads(path.read_bytes())
        facts, camera, objects = content["metadata"], content["camera"], content["instances"]
        for track in (camera, *objects):
            count = len(track["positions"])
            if count != facts["num_frames"]:
                raise ValueError(f"it has {count} poses for {facts['num_frames']} frames")
        motion = Motion.from_kubric(
            facts["frame_rate"],
            camera["positions"],
            camera["quaternions"],
            [body["positions"] for body in objects],
            [body["quaternions"] for body in objects],
        )
        flags = dict(content.get("flags", {}))
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. {advice}") from error
    except KeyError as error:
        raise UserError(f"{path}: has no entry {error}. {advice}") from error
    except (TypeError, ValueError) as error:
        raise UserError(f"{path}: is not Kubric's metadata ({error}). {advice}") from error
    splits = frozenset(str(value) for key, value in flags.items() if key.endswith("split"))
    return Metadata(motion, splits)


def frame_files(folder: Path, motion: Motion) -> list[Path]:
    """Returns the paths of a scene's frames.

    The names come from the metadata and not from a listing, so that a lost frame is an error and
    does not shift the later frames in time.
    """
    return [folder / f"rgba_{t:05d}.png" for t in range(len(motion.times))]


def iter_frames(folder: Path, fps: float, size: Size) -> Iterator[np.ndarray]:
    """Yields a scene's frames as uint8 [H, W, 3] at `fps`, whatever its own rate."""
    motion = read_metadata(folder).motion
    for file in pick_by_time(zip(motion.times, frame_files(folder, motion), strict=True), fps):
        yield np.array(images.resize_image(images.read_image(file), size))
