"""Scores and times taggers on videos whose shots are labelled, for `sdm evaluate --shots`."""

import itertools
import logging
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import scenedetect
from tqdm import tqdm

from sdm_jax.data.tables import read_shots
from sdm_jax.errors import UserError
from sdm_jax.evaluation.footage.readers import Points, sampled_flow
from sdm_jax.sdm.trained import Encoder
from sdm_jax.tagging.shots import Row, Video, check_can_tag, read_videos, rows_of
from sdm_jax.tagging.tags import Measures, tags_of
from sdm_jax.video.reading import iter_frames

TOLERANCE = 0.25  # An edit may be found this many seconds from where it is labelled.
CONFIDENCES = (0, 0.6, 0.8, 1)  # the edges of the bins in which confidence is checked
SPACING = 8  # pixels between the points that are kept of the dense flow
MOVER = 0.02  # the fraction of the frame, fitting the background worst, that counts as the object
FLOW_NOISE = 0.5  # pixels
# For optical flow, objects move if they are faster than the first plus the second times the camera.
OBJECT_SPEED = (0.003, 0.15)

Scores = dict[str, float | None]
Tagger = Callable[[Iterable[Path]], Iterator[list[Row]]]


def evaluate(model: Encoder, table: Path, baselines: bool) -> dict[str, Scores]:
    """Returns the scores of the model and of the baseline. docs/tagging.md defines them."""
    check_can_tag(model)
    truth = {Path(video): _labels(table, shots) for video, shots in read_shots(table).items()}
    if not truth:
        raise UserError(f"{table}: has no shots. Give one row for each.")

    def with_model(paths: Iterable[Path]) -> Iterator[list[Row]]:
        return (rows_of(model, video) for video in read_videos(model, map(Video, paths)))

    taggers: dict[str, Tagger] = {"model": with_model, "optical flow": lambda x: map(flow_tags, x)}
    results = {}
    for name, tagger in itertools.islice(taggers.items(), 1 + baselines):
        list(tagger(list(truth)[:1]))  # This compiles.
        began = time.process_time()
        found = list(tagger(tqdm(truth, f"Tagging with {name}", unit="video", mininterval=1)))
        seconds = (time.process_time() - began) / len(truth)
        results[name] = scores(truth.values(), found) | dict(cpu_seconds_per_video=seconds)
    return results


def scores(truth: Iterable[Sequence[Row]], found: Iterable[Sequence[Row]]) -> Scores:
    """Compares each video's labelled shots with those that were found."""
    right: dict[str, list[bool]] = dict(
        edits_found=[], edits_real=[], camera=[], still=[], moving=[]
    )
    sure = []
    for labels, rows in zip(truth, found, strict=True):
        cuts = [row["start_s"] for row in rows[1:]]
        hits = [
            any(a["end_s"] - TOLERANCE <= x <= b["start_s"] + TOLERANCE for x in cuts)
            for a, b in itertools.pairwise(labels)
        ]
        right["edits_found"] += hits
        right["edits_real"] += [i < sum(hits) for i in range(len(cuts))]
        for label in labels:
            row = max(rows, key=lambda x: _overlap(x, label))
            checks = {}
            if accepted := label.get("camera", "").split():
                checks["camera"] = row["camera"].partition("+")[0] in accepted
            if objects := label.get("objects"):
                checks[objects] = row["objects"] == objects
            for name, is_right in checks.items():
                right[name].append(is_right)
            if len(checks) == 2:
                sure.append((row["confidence"], all(checks.values())))
    results: Scores = {name: float(np.mean(x)) if x else None for name, x in right.items()}
    for low, high in itertools.pairwise(CONFIDENCES):
        within = [x for x in sure if low < max(x[0], 1e-9) <= high]
        said, was = np.mean(within, axis=0).tolist() if within else (None, None)
        results |= {
            f"shots_to_{high}": len(within),
            f"said_to_{high}": said,
            f"right_to_{high}": was,
        }
    return results


def flow_tags(path: Path, fps: float = 3, size: int = 224) -> list[Row]:
    """Tags as a user would without a model: by PySceneDetect, optical flow and homographies.

    It names the camera's moves by the model's rules.
    """
    logging.getLogger("pyscenedetect").setLevel(logging.WARNING)
    scenes = scenedetect.detect(str(path), scenedetect.AdaptiveDetector(min_scene_len=1))
    bounds = [0.0, *(start.seconds for start, _ in scenes[1:]), math.inf]
    flows = sampled_flow(iter_frames(path, fps, size), SPACING)
    motion = fps * np.reshape([_motion(*points, size) for points in flows], (-1, 7))
    rows, times = [], np.arange(len(motion) + 1) / fps
    for start, end in itertools.pairwise(bounds):
        affine, speeds = np.hsplit(motion[(times[:-1] >= start) & (times[1:] < end)], [6])
        camera = np.hypot(*affine[:, [0, 3]].T).sum()
        moving = speeds.sum() / (OBJECT_SPEED[0] * len(affine) + OBJECT_SPEED[1] * camera or 1)
        tags = tags_of(Measures(affine, 0 * affine, speeds * [1, 0], moving), fps)
        rows.append(dict(start_s=start, end_s=end, **tags._asdict()))
    return rows


def _motion(before: Points, after: Points, size: int) -> np.ndarray:
    """Returns the background's affine motion [6] and the object's speed, in sides of the frame."""
    homography, _ = cv2.findHomography(before, after, cv2.RANSAC, ransacReprojThreshold=1.0)
    if homography is None:
        return np.zeros(7)
    carried = cv2.perspectiveTransform(before[None], homography)[0]
    # A point that leaves the frame has no flow to trust.
    stays = ((carried >= 0) & (carried < size)).all(axis=1)
    unexplained = np.where(stays, np.linalg.norm(after - carried, axis=1), 0)
    object_speed = max(np.quantile(unexplained, 1 - MOVER) - FLOW_NOISE, 0) / size
    design = np.column_stack([np.ones(len(before)), (before + carried) / 2 / size - 0.5])
    return np.append(np.linalg.lstsq(design, (carried - before) / size)[0].T, object_speed)


def _labels(table: Path, shots: Mapping[float, Mapping[str, str]]) -> list[Row]:
    """Returns a video's labelled shots. One with no `end_s` lasts until the next starts."""
    labels: list[dict[str, Any]] = []
    for (start, row), following in zip(shots.items(), [*shots, math.inf][1:], strict=True):
        end, objects = row.get("end_s", ""), row.get("objects", "")
        is_time = re.fullmatch(r"(\d+[.,]?\d*|[.,]\d+)?", end)
        if not is_time or objects not in ("", "still", "moving"):
            raise UserError(
                f"{table}: the shot of {row['video']} at {start:g} s needs a number or nothing as "
                "end_s, and still, moving or nothing as objects."
            )
        labels.append({**row, "start_s": start, "end_s": float(end.replace(",", ".") or following)})
    return labels


def _overlap(a: Row, b: Row) -> float:
    return min(a["end_s"], b["end_s"]) - max(a["start_s"], b["start_s"])
