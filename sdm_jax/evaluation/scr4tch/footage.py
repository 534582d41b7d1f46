"""Tests Scr4tch on videos that have their camera's true motion in a CSV, as `sdm evaluate` takes.

Axes: T frames, S = T - 1 transitions.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation
from tqdm import tqdm

from sdm_jax.errors import UserError
from sdm_jax.evaluation.footage import clips, readers, scores
from sdm_jax.evaluation.footage.clips import LabelledClip
from sdm_jax.evaluation.scr4tch import metrics, views
from sdm_jax.evaluation.scr4tch.results import Comparison, Result
from sdm_jax.scr4tch import poses
from sdm_jax.scr4tch.reconstruction import windows
from sdm_jax.scr4tch.trained import Trained

DATA = "footage"
METRICS = ("turn_error", "turn_sign", "heading_30", "still_turn_deg")
NOTE = (
    "turn_error is the median rotation error over the true turn, and turn_sign the share of right "
    "signs, for turns above 2 degrees. heading_30 is the share of directions of travel within 30 "
    "degrees, where a reversed one is wrong."
)


def read(folder: Path, frames: int) -> list[LabelledClip]:
    """Returns the first `frames` frames of each video whose camera is known throughout them."""
    found = []
    for pair in clips.list_labelled(folder):
        clip = clips.read_labelled(*pair)
        if "camera" in clip.truth and np.isfinite(true := clip.truth["camera"][: frames - 1]).all():
            found.append(
                LabelledClip(clip.sequence, clip.frames[:frames].copy(), dict(camera=true))
            )
    if not found:
        raise UserError(f"config.evaluation.footage: no CSV in {folder} gives the camera's motion.")
    return found


def evaluate(model: Trained, labelled: Sequence[LabelledClip], lpips: bool) -> Iterator[Result]:
    """Yields the scores of cameras and of withheld views, for each sequence and then for all."""
    all_motions, all_views = [], []
    for name, group in itertools.groupby(labelled, lambda x: x.sequence):
        motions, tables = [], []
        for clip in tqdm(list(group), "Finding cameras", unit="clip", mininterval=1):
            video = np.array([model.framing(x) for x in clip.frames])
            path, _ = windows.trajectory(model, video)
            baselines = readers.optical_flow(clip.frames), readers.no_motion(clip.frames)
            motions.append((clip.truth, dict(camera=motion_of(path)), *baselines))
            true = path_of(clip.truth["camera"])
            spans = views.spans(len(video), model.config.data.frames)
            tables += views.tables(model, [(video[x], true[x]) for x in spans], lpips)
        yield from _results(f"{DATA}: {name}", motions, tables)
        all_motions += motions
        all_views += tables
    yield from _results(DATA, all_motions, all_views)


def motion_of(path: np.ndarray) -> np.ndarray:
    """Converts poses [T, 4, 4] to a CSV's columns [S, 6]: a step, then yaw, pitch and roll."""
    steps = metrics.steps(path)
    return np.hstack(
        [steps[:, :3, 3], Rotation.from_matrix(steps[:, :3, :3]).as_euler("YXZ", True)]
    )


def path_of(motion: np.ndarray) -> np.ndarray:
    """Undoes `motion_of`, in the first camera's axes."""
    steps = poses.compose(
        Rotation.from_euler("YXZ", motion[:, 3:], True).as_matrix(), motion[:, :3]
    )
    return np.array(list(itertools.accumulate(steps, np.matmul, initial=np.eye(4))))


def _results(
    data: str, motions: Sequence[tuple[scores.Motion, ...]], tables: list[views.Table]
) -> Iterator[Result]:
    """Scores each clip's truth against the three readings that follow it, and pools the views."""
    ours, flow, none = (scores.scores([(x[0], x[i]) for x in motions]) for i in (1, 2, 3))
    rows = [
        Comparison(x, value, {"optical flow": flow[x] or 0.0, "no motion": none[x] or 0.0})
        for x in METRICS
        if (value := ours[x]) is not None
    ]
    yield Result(data, "cameras", NOTE, rows)
    if tables:
        yield Result(data, "withheld views", views.NOTE, views.pooled(tables))
