"""The static DAVIS and static YouTube-VOS tasks.

They regress an object's displacement in the image while the camera is static.
"""

import functools
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict
from tqdm import tqdm

from sdm_jax.data.sources import davis, youtube_vos
from sdm_jax.data.sources.listed import Listed
from sdm_jax.data.sources.masked import MaskedVideo
from sdm_jax.data.sources.notes import Notes
from sdm_jax.errors import AbsentError, UserError
from sdm_jax.evaluation.probemotion import vggt, windows
from sdm_jax.evaluation.probemotion.balance import balance_motion
from sdm_jax.evaluation.probemotion.displacement import COMPONENTS
from sdm_jax.evaluation.probemotion.static_windows import FRAMES, static_windows
from sdm_jax.evaluation.probemotion.task import Example, Problem, Task

READERS = dict(davis=davis.read, youtube_vos=youtube_vos.read)
TITLES = dict(davis="DAVIS", youtube_vos="YouTube-VOS")


def task(config: ConfigDict, key: str) -> Task:
    """Builds the task of a dataset in READERS."""
    # Reading it first reports an absent dataset before any time goes into filtering the other.
    READERS[key](config.data[key])
    settings = tuple(config.data[x] for x in READERS)
    built = _tasks(settings, config.probe.static_cameras, config.features.fps)[key]
    windows.require_clips(key, built.problems[0], built.notes)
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
        cameras = vggt.read_cameras(files[video.name]) if files else None
        try:
            targets = static_windows(video, fps, cameras, notes)
        except UserError as error:
            notes.add("videos left out as unreadable", str(error))
            continue
        ends = windows.choose(video.name, targets)
        examples += [Example(key, video.name, last, targets[last]) for last in ends]
    method = (
        f"the cameras in {folder}" if files else "our estimate from background points, not VGGT"
    )
    return examples, [f"{TITLES[key]}: static windows were chosen by {method}", *notes.lines()]
