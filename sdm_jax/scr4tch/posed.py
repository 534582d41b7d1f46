"""Reads real image sequences with known cameras, in five public layouts."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from sdm_jax.data import images
from sdm_jax.data.sources.download import read_json, read_text, walk
from sdm_jax.errors import UserError, first_line
from sdm_jax.scr4tch.poses import OPENGL, compose
from sdm_jax.scr4tch.squares import square

MAX_LAG = 0.02  # seconds between a TUM image and its pose
INTRINSICS = "intrinsics.json"

# Camera-to-world poses [4, 4] with OpenCV's axes, by image; and the focal length in image widths.
Listing = tuple[dict[Path, np.ndarray], float | None]


@dataclasses.dataclass(frozen=True)
class Posed:
    frames: np.ndarray  # uint8 [T, S, S, 3], the middle squares
    poses: np.ndarray  # [T, 4, 4]
    focal: float | None  # in the squares' widths


def find(root: Path) -> list[Path]:
    """The sequences at any depth."""
    found = []
    for folder, subfolders, _ in walk(root) if root.is_dir() else ():
        if _layout(folder):
            found.append(folder)
            subfolders.clear()
    if not found:
        raise UserError(
            f"config.evaluation.posed: {root} holds no posed sequence. Give a folder with one of "
            f"{', '.join(LAYOUTS)}, at any depth."
        )
    return sorted(found)


def read(folder: Path, size: int) -> Posed:
    """Images go by folder and then by number. One that is listed but absent is left out."""
    name = _layout(folder)
    try:
        listed, focal = LAYOUTS[name](folder)
        parents = sorted({x.parent for x in listed})
        present = (x for parent in parents for x in images.list_images(parent))
        found = {x: listed[y] for x in present for y in (x.with_suffix(""), x) if y in listed}
        files = list(found)
        poses = np.array([found[x] for x in files], float).reshape(len(files), 4, 4)
        if not (np.isfinite(poses).all() and (np.linalg.det(poses) > 0).all()):
            raise ValueError("a pose is not a rotation and a shift")
    except UserError:
        raise
    except (
        AttributeError,
        IndexError,
        KeyError,
        TypeError,
        ValueError,
        ZeroDivisionError,
    ) as error:
        raise UserError(
            f"{folder / name}: cannot be read ({type(error).__name__}: {first_line(error)}). "
            "Fetch it again."
        ) from error
    if len(files) < 2:
        raise UserError(f"{folder}: has fewer than two images with a pose. Fetch it again.")
    width, height = images.read_image(files[0]).size
    frames = np.array([square(np.asarray(images.read_image(x)), size) for x in files])
    return Posed(frames, poses, focal * width / min(width, height) if focal else None)


def _layout(folder: Path) -> str:
    return next((name for name in LAYOUTS if any(folder.glob(name))), "")


def _nerf(folder: Path) -> Listing:
    """Camera-to-world, with OpenGL's axes."""
    content = read_json(folder / "transforms.json")
    listed = {
        _or_smaller(folder / x["file_path"]): np.array(x["transform_matrix"], float) @ OPENGL
        for x in content["frames"]
    }
    camera = content | content["frames"][0]
    if "fl_x" in camera:
        return listed, float(camera["fl_x"]) / float(camera["w"])
    return listed, 0.5 / math.tan(float(camera["camera_angle_x"]) / 2)


def _or_smaller(image: Path) -> Path:
    """Nerfstudio's and DL3DV's cameras name `images` even where only `images_4` is kept."""
    homes = (Path(f"{image.parent}{suffix}") for suffix in ("", "_2", "_4", "_8"))
    return next((x for x in homes if x.is_dir()), image.parent) / image.name


def _long_lrm(folder: Path) -> Listing:
    """World-to-camera."""
    frames = read_json(folder / "opencv_cameras.json")["frames"]
    listed = {folder / x["file_path"]: np.linalg.inv(np.array(x["w2c"], float)) for x in frames}
    return listed, float(frames[0]["fx"]) / float(frames[0]["w"])


def _kitti(folder: Path) -> Listing:
    """A 3 x 4 matrix on each line, for the left camera."""
    rows = np.array(list(_rows(folder / "poses.txt")), float).reshape(-1, 3, 4)
    left = [x for x in ("image_l", "image_0", "image_2") if (folder / x).is_dir()]
    files = images.list_images(folder / (left or ["image_0"])[0])
    if len(files) != len(rows):
        raise ValueError(f"{len(rows)} poses for {len(files)} images")
    return dict(zip(files, compose(rows[..., :3], rows[..., 3]), strict=True)), _focal(folder)


def _seven_scenes(folder: Path) -> Listing:
    """A 4 x 4 matrix beside each image."""
    colour = (x for x in images.list_images(folder) if x.stem.endswith(".color"))
    files = {x: x.with_name(f"{x.stem.removesuffix('.color')}.pose.txt") for x in colour}
    return {x: np.array(list(_rows(pose)), float) for x, pose in files.items()}, _focal(folder)


def _tum(folder: Path) -> Listing:
    """Poses at their own rate, as time, centre and xyzw quaternion."""
    track = np.array(list(_rows(folder / "groundtruth.txt")), float)
    poses, listed = compose(Rotation.from_quat(track[:, 4:]).as_matrix(), track[:, 1:4]), {}
    times = KDTree(track[:, :1])
    for time, name in _rows(folder / "rgb.txt"):
        lag, nearest = times.query([float(time)])
        if lag <= MAX_LAG:
            listed[folder / name] = poses[nearest]
    return listed, _focal(folder)


def _rows(path: Path) -> Iterator[list[str]]:
    lines = (x.replace(",", " ").replace('"', " ").split() for x in read_text(path).splitlines())
    return (x for x in lines if x and not x[0].startswith("#"))


def _focal(folder: Path) -> float | None:
    if not (folder / INTRINSICS).exists():
        return None
    camera = read_json(folder / INTRINSICS)
    return float(camera["fx"]) / float(camera["width"])


LAYOUTS: dict[str, Callable[[Path], Listing]] = {  # by the file that marks each
    "transforms.json": _nerf,
    "opencv_cameras.json": _long_lrm,
    "groundtruth.txt": _tum,
    "poses.txt": _kitti,
    "frame-*.pose.txt": _seven_scenes,
}
