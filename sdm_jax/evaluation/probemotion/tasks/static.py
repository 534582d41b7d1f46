"""The static DAVIS and static YouTube-VOS tasks.

They regress an object's displacement in the image while the camera is static.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict
from scipy import ndimage
from tqdm import tqdm

from sdm_jax.data.sources import masked
from sdm_jax.data.sources.masked import VOID, MaskedVideo
from sdm_jax.data.sources.source import Listed, Notes
from sdm_jax.errors import AbsentError, UserError
from sdm_jax.evaluation.probemotion.cameras import (
    Step,
    estimate,
    motion_between,
    read_cameras,
    shrink,
)
from sdm_jax.evaluation.probemotion.task import (
    Example,
    Problem,
    Task,
    balance_motion,
    choose_ends,
    require_clips,
)
from sdm_jax.video.images import read_image

READERS = dict(davis=masked.read_davis, youtube_vos=masked.read_youtube_vos)
TITLES = dict(davis="DAVIS", youtube_vos="YouTube-VOS")

FRAMES = 4
MAX_STEP = Step(degrees=2.0, distance=0.05)

# Such a function gives the camera's motion between two numbered images, or None if it is unknown.
Steps = Callable[[int, int], Step | None]

COMPONENTS = ("dx", "dy")
MIN_SPAN = 15  # An object must span more than this many pixels in every frame of a window.
MIN_TRAVEL = 0.05  # Its centroid must move at least this fraction of the image over the window.


def task(config: ConfigDict, key: str) -> Task:
    """Builds the task of a dataset in READERS."""
    # Reading it first reports an absent dataset before any time goes into filtering the other.
    READERS[key](config.data[key])
    settings = tuple(config.data[x] for x in READERS)
    built = _tasks(settings, config.probe.static_cameras, config.features.fps)[key]
    require_clips(key, built.problems[0], built.notes)
    return built


@functools.lru_cache(1)
def _tasks(settings: tuple[str, ...], cameras: str, fps: float) -> dict[str, Task]:
    """Builds a task for each dataset that is present. They share training clips and sources."""
    if cameras and not Path(cameras).expanduser().is_dir():
        raise UserError(
            f"config.probe.static_cameras: {cameras} is not a folder. Give one that holds "
            "davis/NAME.npz and youtube_vos/NAME.npz, or none."
        )
    datasets, notes = {}, []
    for (key, read), setting in zip(READERS.items(), settings, strict=True):
        try:
            datasets[key] = {video.name: video for video in read(setting)}
        except AbsentError as error:
            notes.append(
                f"Unlike the paper's, this probe is trained without {TITLES[key]}. {error}"
            )

    train, tests = [], []
    for key, videos in datasets.items():
        folder = Path(cameras, key).expanduser() if cameras else None
        examples, lines = _examples(key, list(videos.values()), folder, fps)
        train += [x for x in examples if not videos[x.video].test]
        tests.append([x for x in examples if videos[x.video].test])
        notes += lines
    train, *tests = balance_motion(train, *tests)

    used = {(x.source, x.video) for split in (train, *tests) for x in split}
    sources = []
    for key, videos in datasets.items():
        used_videos = [video for name, video in videos.items() if (key, name) in used]
        if used_videos:
            sources.append(Listed(key, [x.footage().video(x.name, x.test) for x in used_videos]))
    tasks = {}
    for key, test in zip(datasets, tests, strict=True):
        problems = [Problem(key, train, test)]
        tasks[key] = Task(key, "primary", FRAMES, sources, problems, COMPONENTS, notes=notes)
    return tasks


def _examples(
    key: str, videos: Sequence[MaskedVideo], folder: Path | None, fps: float
) -> tuple[list[Example], list[str]]:
    """Returns a dataset's examples before balancing, and the notes on how they were chosen."""
    files = {path.stem: path for path in folder.glob("*.npz")} if folder else {}
    notes, examples = Notes(TITLES[key]), []
    for video in tqdm(videos, f"Filtering {key}", unit="video", delay=5, mininterval=1):
        if files and video.name not in files:
            notes.add("videos left out for lack of a file of cameras", video.name)
            continue
        cameras = read_cameras(files[video.name]) if files else None
        try:
            targets = static_windows(video, fps, cameras, notes)
        except UserError as error:
            notes.add("videos left out as unreadable", str(error))
            continue
        ends = choose_ends(video.name, targets)
        examples += [Example(key, video.name, last, targets[last]) for last in ends]
    method = (
        f"the cameras in {folder}" if files else "our estimate from background points, not VGGT"
    )
    return examples, [f"{TITLES[key]}: static windows were chosen by {method}", *notes.lines()]


def static_windows(
    video: MaskedVideo, fps: float, cameras: Mapping[int, np.ndarray] | None, notes: Notes
) -> dict[int, np.ndarray]:
    """Finds the windows of FRAMES frames that have a static camera and a large, moving object.

    Args:
        video: The video, with its masks of object ids.
        fps: The rate at which its frames are sampled.
        cameras: World-to-camera matrices [3, 4] by image number. Without them, the camera's motion
            is estimated from the background.
        notes: The notes to which it adds what was left out, and why.

    Returns:
        The object's displacement [2] in each such window, by the window's last frame.
    """
    footage = video.footage()
    picked = footage.pick(fps)
    blobs = {}
    for n in picked:
        name = f"{video.name}/{footage.files[n].stem}"
        if (mask := video.mask(footage.files[n])) is None:
            notes.add("frames without a mask, whose windows are left out", name)
            continue
        if (mask == VOID).any():
            notes.add("masks with void pixels, which are neither object nor background", name)
        blobs[n] = measure(mask)
    if len(picked) < FRAMES:
        notes.add(f"videos left out for having under {FRAMES} frames", video.name)
        return {}

    if cameras is None:
        camera_motion = _from_background(video, footage.files)
    else:
        camera_motion = _from_cameras(cameras)
    moving, static = {}, {}
    for last in range(FRAMES - 1, len(picked)):
        window = picked[last + 1 - FRAMES : last + 1]
        if len(set(window)) < FRAMES:
            notes.add("videos with missing images, whose windows are left out", video.name)
        elif (target := displacement([blobs.get(n, {}) for n in window])) is not None:
            moving[last] = target
    for last, target in moving.items():
        times = range(last + 2 - FRAMES, last + 1)
        motions = [camera_motion(picked[t - 1], picked[t]) for t in times]
        if None in motions:
            notes.add("videos with windows left out for lack of a camera estimate", video.name)
        if all(map(is_static, motions)):
            static[last] = target
    if not static:
        cause = "a static camera" if moving else "a large, moving object"
        notes.add(f"videos left out because no window has {cause}", video.name)
    return static


def is_static(step: Step | None) -> bool:
    """Returns whether a camera's motion is known, and below both limits of MAX_STEP."""
    return (
        step is not None and step.degrees < MAX_STEP.degrees and step.distance < MAX_STEP.distance
    )


def _from_cameras(cameras: Mapping[int, np.ndarray]) -> Steps:
    def motion(a: int, b: int) -> Step | None:
        if a not in cameras or b not in cameras:
            return None
        return motion_between(cameras[a], cameras[b])

    return motion


def _from_background(video: MaskedVideo, files: Mapping[int, Path]) -> Steps:
    @functools.lru_cache(2)
    def grey(n: int) -> np.ndarray:
        return shrink(read_image(files[n]))

    @functools.cache
    def motion(a: int, b: int) -> Step | None:
        return estimate(grey(a), grey(b), np.array(video.mask(files[a]), bool))

    return motion


class Blob(NamedTuple):
    """One object in one mask.

    `centroid` [2] is measured right and down, in image widths and heights. `span` is the longer
    side of the object's bounding box. It and `area` are in pixels.
    """

    centroid: np.ndarray
    span: int
    area: int


def measure(mask: np.ndarray) -> dict[int, Blob]:
    """Returns the objects of a mask, uint8 [H, W], by their ids."""
    blobs = {}
    for i, box in enumerate(ndimage.find_objects(mask, VOID - 1), 1):
        if box:
            y, x = np.nonzero(mask[box] == i)
            centroid = np.array([box[1].start + x.mean(), box[0].start + y.mean()]) + 0.5
            blobs[i] = Blob(centroid / mask.shape[::-1], max(mask[box].shape), len(x))
    return blobs


def displacement(window: Sequence[Mapping[int, Blob]]) -> np.ndarray | None:
    """Returns an object's displacement [2] between the last two frames of a window.

    The object is the largest of those that stay large enough and travel far enough. If there is no
    such object, the result is None.

    Args:
        window: Each frame's objects, as `measure` returns them.
    """
    passing = []
    for object_id in window[0]:
        if not all(object_id in blobs for blobs in window):
            continue
        track = [blobs[object_id] for blobs in window]
        travel = np.linalg.norm(track[-1].centroid - track[0].centroid)
        if min(blob.span for blob in track) > MIN_SPAN and travel >= MIN_TRAVEL:
            passing.append(track)
    if not passing:
        return None
    *_, earlier, later = max(passing, key=lambda track: sum(blob.area for blob in track))
    return later.centroid - earlier.centroid
