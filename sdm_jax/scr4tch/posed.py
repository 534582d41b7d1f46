"""Reads real image sequences with known cameras, in five public layouts."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from sdm_jax.data.sources.download import read_json, read_text, walk
from sdm_jax.errors import MALFORMED, UserError, first_line
from sdm_jax.scr4tch.framing import Framing
from sdm_jax.scr4tch.geometry import OPENGL, compose
from sdm_jax.video import images

MAX_LAG = 0.02  # A TUM image and its pose may be this many seconds apart.
INTRINSICS = "intrinsics.json"

# Each layout's reader returns every image's camera-to-world pose [4, 4] with OpenCV's axes, and
# the focal length in image widths if it is known.
Listing = tuple[dict[Path, np.ndarray], float | None]


@dataclasses.dataclass(frozen=True)
class Posed:
    """A sequence of T frames with their true cameras."""

    frames: np.ndarray  # uint8 [T, H, W, 3]
    poses: np.ndarray  # [T, 4, 4]: camera-to-world, with OpenCV's axes
    focal: float | None  # the focal length in widths of a frame, if known


def find(root: Path) -> list[Path]:
    """Returns the folders of all posed sequences at any depth under `root`.

    Raises:
        UserError: If there is none.
    """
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


def read(folder: Path, size: int, whole: bool = False) -> Posed:
    """Reads the sequence in a folder that `find` returned, as `Framing(size, whole)` frames it.

    Images are ordered by folder and then by number. One that is listed but absent is left out.

    Raises:
        UserError: If the cameras cannot be read, or fewer than two images have a pose.
    """
    name = _layout(folder)
    try:
        listed, focal = LAYOUTS[name](folder)
        found = _present_images(listed)
        files = list(found)
        poses = np.array([found[x] for x in files], float).reshape(len(files), 4, 4)
        if not (np.isfinite(poses).all() and (np.linalg.det(poses) > 0).all()):
            raise ValueError("a pose is not a rotation and a shift")
    except UserError:
        raise
    except (*MALFORMED, ZeroDivisionError) as error:
        raise UserError(
            f"{folder / name}: cannot be read ({type(error).__name__}: {first_line(error)}). "
            "Fetch it again."
        ) from error
    if len(files) < 2:
        raise UserError(f"{folder}: has fewer than two images with a pose. Fetch it again.")
    first, framing = np.asarray(images.read_image(files[0])), Framing(size, whole)
    frames = [framing(np.asarray(images.read_image(x))) for x in files]
    if len({x.shape for x in frames}) > 1:
        raise UserError(f"{folder}: its images have different shapes. Give those of one camera.")
    widths = first.shape[1] / framing.crop(first).shape[1]
    return Posed(np.array(frames), poses, focal * widths if focal else None)


def _present_images(listed: dict[Path, np.ndarray]) -> dict[Path, np.ndarray]:
    """Returns the pose of each listed image that exists. A listing may leave off the suffix."""
    found = {}
    for parent in sorted({path.parent for path in listed}):
        for image in images.list_images(parent):
            if image in listed:
                found[image] = listed[image]
            elif image.with_suffix("") in listed:
                found[image] = listed[image.with_suffix("")]
    return found


def _layout(folder: Path) -> str:
    """Returns the key of `LAYOUTS` that a folder matches, or "" if it matches none."""
    return next((name for name in LAYOUTS if any(folder.glob(name))), "")


def _nerf(folder: Path) -> Listing:
    """Reads NeRF's layout, whose poses are camera-to-world with OpenGL's axes."""
    content = read_json(folder / "transforms.json")
    listed = {}
    for frame in content["frames"]:
        image = _full_or_downscaled(folder / frame["file_path"])
        listed[image] = np.array(frame["transform_matrix"], float) @ OPENGL
    camera = content | content["frames"][0]
    if "fl_x" in camera:
        return listed, float(camera["fl_x"]) / float(camera["w"])
    return listed, 0.5 / math.tan(float(camera["camera_angle_x"]) / 2)


def _full_or_downscaled(image: Path) -> Path:
    """Returns an image's path in its own folder or, if that is absent, in a downscaled copy.

    Nerfstudio's and DL3DV's cameras name `images` even where only `images_4` is kept.
    """
    folders = (Path(f"{image.parent}{suffix}") for suffix in ("", "_2", "_4", "_8"))
    return next((x for x in folders if x.is_dir()), image.parent) / image.name


def _long_lrm(folder: Path) -> Listing:
    """Reads Long-LRM's layout, whose poses are world-to-camera."""
    frames = read_json(folder / "opencv_cameras.json")["frames"]
    listed = {folder / x["file_path"]: np.linalg.inv(np.array(x["w2c"], float)) for x in frames}
    return listed, float(frames[0]["fx"]) / float(frames[0]["w"])


def _kitti(folder: Path) -> Listing:
    """Reads KITTI's layout, which has a 3 x 4 matrix for the left camera on each line."""
    rows = np.array(list(_rows(folder / "poses.txt")), float).reshape(-1, 3, 4)
    left = [x for x in ("image_l", "image_0", "image_2") if (folder / x).is_dir()]
    files = images.list_images(folder / (left or ["image_0"])[0])
    if len(files) != len(rows):
        raise ValueError(f"{len(rows)} poses for {len(files)} images")
    return dict(zip(files, compose(rows[..., :3], rows[..., 3]), strict=True)), _focal(folder)


def _seven_scenes(folder: Path) -> Listing:
    """Reads the layout of 7-Scenes, which has a file with a 4 x 4 matrix beside each image."""
    colour = (x for x in images.list_images(folder) if x.stem.endswith(".color"))
    files = {x: x.with_name(f"{x.stem.removesuffix('.color')}.pose.txt") for x in colour}
    return {x: np.array(list(_rows(pose)), float) for x, pose in files.items()}, _focal(folder)


def _tum(folder: Path) -> Listing:
    """Reads TUM's layout, and gives each image the pose that is nearest in time.

    Poses come at their own rate, each as a time, a centre and an xyzw quaternion.
    """
    track = np.array(list(_rows(folder / "groundtruth.txt")), float)
    poses = compose(Rotation.from_quat(track[:, 4:]).as_matrix(), track[:, 1:4])
    times = KDTree(track[:, :1])
    listed = {}
    for time, name in _rows(folder / "rgb.txt"):
        lag, nearest = times.query([float(time)])
        if lag <= MAX_LAG:
            listed[folder / name] = poses[nearest]
    return listed, _focal(folder)


def _rows(path: Path) -> Iterator[list[str]]:
    """Returns the fields on each line of a text file, skipping blank lines and comments."""
    lines = (x.replace(",", " ").replace('"', " ").split() for x in read_text(path).splitlines())
    return (x for x in lines if x and not x[0].startswith("#"))


def _focal(folder: Path) -> float | None:
    """Returns the focal length in image widths from a folder's INTRINSICS, if it has that file."""
    if not (folder / INTRINSICS).exists():
        return None
    camera = read_json(folder / INTRINSICS)
    return float(camera["fx"]) / float(camera["width"])


# Each key is the pattern of the file that marks a layout.
LAYOUTS: dict[str, Callable[[Path], Listing]] = {
    "transforms.json": _nerf,
    "opencv_cameras.json": _long_lrm,
    "groundtruth.txt": _tum,
    "poses.txt": _kitti,
    "frame-*.pose.txt": _seven_scenes,
}
