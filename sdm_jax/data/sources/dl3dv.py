"""Reads DL3DV-10K, which has images of static scenes with their camera poses.

30% of the scenes test the probe, and are held out.
"""

import dataclasses
import logging
import math
import re
from collections.abc import Collection
from pathlib import Path, PureWindowsPath

import numpy as np
from ml_collections import ConfigDict

from sdm_jax.data.sources import download
from sdm_jax.data.sources.download import Download, Footage
from sdm_jax.data.sources.source import Notes, Source, Video, fingerprint, in_threads
from sdm_jax.data.tables import folded, is_missing, read_sheet
from sdm_jax.errors import UserError, named, named_damage

DURATIONS, POSES = "DL3DV-valid.csv", "transforms.json"
DOWNLOAD = Download(
    "dl3dv",
    "batches 1K to 7K of DL3DV-10K (480P, images and poses; github.com/DL3DV-10K/Dataset)",
    f"BATCH/HASH/{POSES} beside images_8 or images_4, and that repository's cache/{DURATIONS}",
)
IMAGE_FOLDERS = ("images_8", "images_4", "images_2", "images")  # The smallest is read fastest.
LATER_BATCHES = {"8K", "9K", "10K", "11K"}
_HASH = re.compile(r"[0-9a-f]{64}")
_FROM_OPENGL = np.diag([1.0, -1.0, -1.0, 1.0])

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Dl3dvScene:
    """One scene of the download, with its folder of images and its duration if that is known."""

    name: str
    images: Path
    seconds: float | None
    default_rate: float  # This frame rate applies if `seconds` is unknown.

    def read(self) -> tuple[Footage, dict[int, np.ndarray]]:
        """Returns the images, and camera-to-world poses [4, 4] in OpenCV axes by image number."""
        files, poses = (
            download.numbered_images(self.images),
            _read_poses(self.images.parent / POSES),
        )
        # Either list can lack frames that the video had.
        numbers = files.keys() | poses.keys()
        count = max(numbers) - min(numbers) + 1
        return Footage(files, count / self.seconds if self.seconds else self.default_rate), poses


@dataclasses.dataclass
class Dl3dv(Source):
    """The usable scenes of a DL3DV download, as a source of videos."""

    scenes: list[Dl3dvScene]
    notes: list[str]  # These messages report the scenes that were left out.
    name: str = "dl3dv"
    typical_frames: int = 140
    lowest_rate: float = 0.0  # A scene with fewer images a second is left out.

    @property
    def stamp(self) -> str:
        """A hash of the names and sizes of the scenes' files. It opens none."""

        def facts(scene: Dl3dvScene) -> str:
            files = [scene.images.parent / POSES, *sorted(scene.images.glob("*"))]
            rate = scene.seconds or -scene.default_rate
            return fingerprint(scene.name, rate, [(x.name, download.size(x)) for x in files])

        return fingerprint(in_threads(facts, self.scenes), self.lowest_rate)

    def videos(self) -> list[Video]:
        slow, videos = Notes("DL3DV"), []
        for video, rate in in_threads(_video_and_rate, self.scenes):
            if rate < self.lowest_rate:
                slow.add("scenes left out because their frames would repeat", video.name)
            else:
                videos.append(video)
        for line in (*self.notes, *slow.lines()):
            log.warning("%s", line)
        if not videos:
            raise UserError(
                f"config.features.fps: no DL3DV scene has {self.lowest_rate:g} images a second. "
                "Lower it."
            )
        return videos

    def find(self, names: Collection[str]) -> list[Video]:
        return [_video_and_rate(scene)[0] for scene in self.scenes if scene.name in names]


def from_config(config: ConfigDict) -> Dl3dv:
    """Finds the scenes under `config.data.dl3dv`, and notes why any of them cannot be used."""
    root, rate = DOWNLOAD.root(config.data.dl3dv), config.data.dl3dv_fps
    folders, zips, tables = _search(root)
    if zips and not folders:
        raise UserError(
            f"config.data.dl3dv: {root} holds only zipped scenes, such as {min(zips.values())}. "
            "Unzip each into a folder of its own name."
        )
    durations: dict[str, float | None] = {}
    for table in tables:
        durations |= _read_durations(table, folders)
    notes, scenes = Notes("DL3DV"), []
    for name in sorted(zips.keys() - folders.keys()):
        notes.add("scenes left out because they are still zipped", name)
    for name in sorted(durations.keys() - folders.keys() - zips.keys()):
        notes.add(f"scenes of any batch that {DURATIONS} lists but the download lacks", name)
    for name, folder in sorted(folders.items()):
        images = [folder / x for x in IMAGE_FOLDERS if (folder / x).is_dir()]
        if LATER_BATCHES & set(folder.relative_to(root).parts):
            notes.add("scenes left out because the paper stops at batch 7K", name)
        elif not _is_whole(folder):
            notes.add(f"scenes left out for lack of images or of {POSES}", name)
        elif not (durations.get(name) or rate):
            cure = "set config.data.dl3dv_fps to use them"
            if not tables:
                cure = f"add {DURATIONS} or {cure}"
            cause = f"of {len(folders):,} scenes, those left out because their duration is unknown"
            notes.add(f"{cause}; {cure}", name)
        else:
            if not durations.get(name):
                notes.add(f"scenes of unknown duration, taken to have {rate:g} fps", name)
            scenes.append(Dl3dvScene(name, images[0], durations.get(name), rate))
    if not scenes:
        raise DOWNLOAD.absent(". ".join([f"{root} has no scene to use", *notes.lines()]))
    return Dl3dv(scenes, notes.lines(), lowest_rate=config.data.skip_repeats * config.features.fps)


def test_names(setting: str) -> set[str]:
    """Returns the names of the test scenes, even those left out now: a later run may probe them."""
    root = DOWNLOAD.root(setting)
    folders, zips, _ = _search(root)
    if not folders and not zips:
        raise DOWNLOAD.absent(f"{root} has no scene")
    return set(filter(download.in_test, [*folders, *zips]))


def _video_and_rate(scene: Dl3dvScene) -> tuple[Video, float]:
    try:
        footage, _ = scene.read()
        return footage.video(scene.name, download.in_test(scene.name)), footage.rate
    except UserError as error:
        return download.unreadable(scene.name, str(error), download.in_test(scene.name)), math.inf


def _search(root: Path) -> tuple[dict[str, Path], dict[str, Path], list[Path]]:
    """Returns the scene folders and the zipped scenes, both by name, and the duration tables."""
    folders: dict[str, Path] = {}
    zips: dict[str, Path] = {}
    tables: list[Path] = []
    for folder, subfolders, files in download.walk(root):
        if POSES in files or _HASH.fullmatch(folder.name):
            # Some downloads put a level between the hash and the files.
            parts = [part.lower() for part in reversed(folder.absolute().parts)]
            name = next(filter(_HASH.fullmatch, parts), parts[0])
            if name in folders and not _HASH.fullmatch(name):
                raise UserError(f"{folder}: has the name of {folders[name]}. Rename one of them.")
            if name not in folders or not _is_whole(folders[name]):
                folders[name] = folder
            subfolders[:] = [x for x in subfolders if x not in IMAGE_FOLDERS]
        zipped = (x for x in files if x.endswith(".zip") and _HASH.fullmatch(x[:-4]))
        zips |= {x[:-4]: folder / x for x in zipped}
        # The authors' download script keeps its copy in a hidden folder.
        tables += filter(Path.is_file, (folder / DURATIONS, folder / ".cache" / DURATIONS))
    return folders, zips, tables


def _is_whole(folder: Path) -> bool:
    return (folder / POSES).is_file() and any((folder / x).is_dir() for x in IMAGE_FOLDERS)


def _read_durations(path: Path, scenes: Collection[str]) -> dict[str, float | None]:
    """Reads each scene's duration in seconds, by hash. An empty cell gives None.

    Rows that name no scene, such as titles and totals, are skipped.
    """
    with named(path):
        sheet, wanted = read_sheet(path), ("hash", "duration")
        lines = {line: [folded(x) for x in row] for line, row in sheet.rows.items()}
        if not (top := next((at for at, row in lines.items() if set(wanted) <= set(row)), 0)):
            raise UserError("has no line that names the columns hash and duration. Fetch it again.")
        name, duration = map(lines[top].index, wanted)
        rows = {line: (folded(x[name]), x[duration]) for line, x in sheet.below(top).items()}
        rows = {line: x for line, x in rows.items() if _HASH.fullmatch(x[0]) or x[0] in scenes}
        seconds = sheet.numbers({(at, 0): x for at, (_, x) in rows.items() if not is_missing(x)})
        for line, (_, text) in rows.items():
            if len(lines[line]) < len(lines[top]):
                raise UserError(f"line {line} has fewer cells than the header. Fetch it again.")
            if seconds.get((line, 0), 1) <= 0:
                raise UserError(f"line {line} has duration {text!r}. Give seconds, such as 63.8.")
    return {scene: seconds.get((line, 0)) for line, (scene, _) in rows.items()}


def _read_poses(path: Path) -> dict[int, np.ndarray]:
    """Reads the camera-to-world poses, [4, 4] in OpenCV axes, by image number.

    `applied_transform` is ignored, since it rotates the world, which cancels between two poses.
    """
    shape = '"frames" that each have "file_path" and a 4x4 "transform_matrix"'
    with named_damage(f"{path}: lacks {shape}. Fetch it again."):
        frames = download.read_json(path)["frames"]
        # The paths name a folder that the downloads lack. A Windows path splits at either slash.
        numbers = [
            download.image_number(PureWindowsPath(frame["file_path"]).stem) for frame in frames
        ]
        matrices = np.array([frame["transform_matrix"] for frame in frames], float)
        poses = matrices.reshape(len(frames), 4, 4) @ _FROM_OPENGL
    rotations = poses[:, :3, :3]
    rigid = np.isfinite(poses).all((1, 2)) & (poses[:, 3, 3] == 1)
    rigid[rigid] = np.isclose(np.linalg.det(rotations[rigid]), 1, atol=0.01)
    # A frame without a valid pose counts as one without any.
    return {n: x for n, x, ok in zip(numbers, poses, rigid, strict=True) if ok and n is not None}
