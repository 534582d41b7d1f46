"""The two tasks that classify.

CameraBench has a classifier for each group of camera-motion labels. Something-Something v2 asks
which of 174 actions a video's first 3 seconds show.
"""

import collections
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from ml_collections import ConfigDict

from sdm_jax.data.sources import camerabench, ssv2
from sdm_jax.data.sources.camerabench import LabelledVideo
from sdm_jax.data.sources.download import TEST_FRACTION
from sdm_jax.data.sources.source import Listed, Notes
from sdm_jax.errors import UserError
from sdm_jax.evaluation.probemotion.task import (
    LONGEST,
    Example,
    Problem,
    Task,
    balance_classes,
    require_clips,
)

NAME, CAMERABENCH_FRAMES, BATCH_SIZE = "camerabench", 5, 16
GROUPS = dict(
    speed=("slow-speed", "regular-speed", "fast-speed"),
    dolly=("dolly-in", "dolly-out"),
    pedestal=("pedestal-up", "pedestal-down"),
    truck=("truck-left", "truck-right"),
    pan=("pan-left", "pan-right"),
    tilt=("tilt-up", "tilt-down"),
    roll=("roll-cw", "roll-ccw"),
    zoom=("zoom-in", "zoom-out"),
)
BY_FILM = "The clips of one film share a split."  # This note marks results that were split so.
STATIC = {"static", "no-motion"}  # These count as slow, whatever speed they come with.

SSV2_FRAMES = 7


def camerabench_task(config: ConfigDict) -> Task:
    clips, notes = camerabench.read(config.data.camerabench), Notes("CameraBench")
    labels = [label for clip in clips for label in clip.labels - STATIC]
    ungrouped = set(labels).difference(*GROUPS.values())
    # The rarest come first, since a misspelt label would be among them.
    for label in sorted(ungrouped, key=lambda x: (labels.count(x), x)):
        notes.add("labels that belong to no group", label)
    ends = _last_frames(clips, config.features.fps, notes)
    clips = [clip for clip in clips if clip.name in ends]
    problems = []
    for group in GROUPS:
        if problem := _problem(group, clips, ends, notes):
            problems.append(problem)
    require_clips(NAME, problems[0] if problems else Problem(NAME, [], []), notes.lines())
    used = {x.video for problem in problems for x in (*problem.train, *problem.test)}
    source = Listed(NAME, [clip.video() for clip in clips if clip.name in used])
    lines = [*notes.lines(), BY_FILM]
    return Task(NAME, "primary", CAMERABENCH_FRAMES, [source], problems, (), BATCH_SIZE, lines)


def _last_frames(clips: Sequence[LabelledVideo], fps: float, notes: Notes) -> dict[str, int]:
    """Returns the last frame to read of each usable video, by the video's name.

    Unusable videos are dropped here, because dropping them later would undo the balancing.
    """

    def length(clip: LabelledVideo) -> int:
        return sum(1 for _ in clip.video().frames(fps, 1))

    ends = {}
    with ThreadPoolExecutor() as pool:
        lengths = {clip.name: pool.submit(length, clip) for clip in clips if clip.path}
    for clip in clips:
        if clip.path is None:
            notes.add("videos that the labels list but the download lacks", clip.name)
            continue
        if clip.path.suffix.lower() == ".gif":
            notes.add("videos read from GIF previews, for lack of an mp4", clip.name)
        try:
            if (count := lengths[clip.name].result()) < CAMERABENCH_FRAMES:
                notes.add(
                    f"videos left out for having under {CAMERABENCH_FRAMES} frames", clip.name
                )
            else:
                ends[clip.name] = min(count, LONGEST) - 1
        except UserError as error:
            notes.add("videos left out as unreadable", str(error))
    return ends


def _problem(
    group: str, clips: Sequence[LabelledVideo], ends: Mapping[str, int], notes: Notes
) -> Problem | None:
    """Builds one group's problem, or returns None if a class has too few films.

    The examples are balanced, split by film, and balanced again in each split.
    """
    classes, examples = GROUPS[group], []
    for clip in clips:
        labels = {"slow-speed"} if group == "speed" and clip.labels & STATIC else clip.labels
        found = [i for i, label in enumerate(classes) if label in labels]
        if len(found) > 1:
            notes.add(
                "videos left out of a group for having two of its labels", f"{clip.name} ({group})"
            )
        elif found:
            film = clip.name.partition(".")[0]  # A name is FILM.SCENE.CLIP.
            examples.append(Example(NAME, clip.name, ends[clip.name], found[0], film))
    examples = balance_classes(examples)
    films: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(len(classes), int))
    for example in examples:
        films[example.film][example.target] += 1
    room, tested = np.full(len(classes), round(TEST_FRACTION * len(examples) / len(classes))), set()
    for film in np.random.default_rng(0).permutation(list(films)):
        if (films[film] <= room).all():
            room -= films[film]
            tested.add(film)
    train = balance_classes([example for example in examples if example.film not in tested])
    test = balance_classes([example for example in examples if example.film in tested])
    if any(len({x.target for x in split}) < len(classes) for split in (train, test)):
        notes.add("groups left out because a class has too few films", group)
        return None
    return Problem(group, train, test, len(classes))


def ssv2_task(config: ConfigDict) -> Task:
    """Builds the task, with short videos too: lengths are known only once they are in the store."""
    source, notes = ssv2.from_config(config), Notes("SSv2")

    def examples(split: dict[str, str]) -> list[Example]:
        found = []
        for key, name in sorted(split.items()):
            if name not in source.classes:
                notes.add("videos left out because their class is unknown", f"{key} ({name})")
            elif key not in source.files:
                notes.add("videos that the labels list but the download lacks", key)
            else:
                found.append(Example(source.name, key, SSV2_FRAMES - 1, source.classes[name]))
        return found

    problem = Problem(
        "ssv2", examples(source.train), examples(source.validation), len(source.classes)
    )
    require_clips("ssv2", problem, notes.lines())
    return Task(
        "ssv2",
        "primary",
        SSV2_FRAMES,
        [source],
        [problem],
        notes=notes.lines(),
        balance_stored=True,
    )
