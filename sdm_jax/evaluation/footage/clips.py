"""Loads clips whose motion is known: videos with a CSV beside them, or rendered natural scenes.

Axes: T frames, S = T - 1 transitions, H and W pixels.
"""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from sdm_jax.data.decoding import decode
from sdm_jax.data.images import resize_image
from sdm_jax.data.sources.folder import find_videos
from sdm_jax.data.world import truth
from sdm_jax.data.world.clips import render_clip
from sdm_jax.errors import UserError
from sdm_jax.sdm.probes.linear import ROTATIONS, TRANSLATIONS

COLUMNS = dict(camera=(*TRANSLATIONS, *ROTATIONS), object=TRANSLATIONS[:2])
LONGEST_SIDE = 512  # Larger frames are scaled down to this many pixels.
MAX_FRAMES = 5_000  # One video may have at most this many frames.
WORLD_FRAMES, WORLD_SIZE = 3, 224


class LabelledClip(NamedTuple):
    """A clip and its true motion.

    Attributes:
        sequence: The name of the clip's sequence, whose clips are also scored together.
        frames: The frames, uint8 [T, H, W, 3].
        truth: The motion of the "camera" [S, 6], the "object" [S, 2] or both. NaN means unknown.
    """

    sequence: str
    frames: np.ndarray
    truth: dict[str, np.ndarray]

    def mirrored(self) -> "LabelledClip":
        """Returns the clip with left and right swapped, in its frames and in its motion."""
        signs = dict(camera=[-1, 1, 1, -1, 1, -1], object=[-1, 1])
        true = {subject: motion * signs[subject] for subject, motion in self.truth.items()}
        return LabelledClip(self.sequence, np.ascontiguousarray(self.frames[:, :, ::-1]), true)


def list_labelled(folder: Path) -> list[tuple[Path, Path]]:
    """Returns each video under a folder that has a CSV of the same name, paired with that CSV.

    Raises:
        UserError: If there is no such video.
    """
    videos = [path for path, files in find_videos(folder) if files == [path]]
    parents = {video.parent for video in videos}
    beside = {path for parent in parents for path in parent.iterdir()}
    tables = {x.with_suffix(""): x for x in beside if x.suffix.lower() == ".csv"}
    found = [(x, tables[x.with_suffix("")]) for x in videos if x.with_suffix("") in tables]
    if not found:
        raise UserError(
            f"{folder}: is not a folder with a video that has its true motion beside it. Give one "
            "with pairs such as walk.mp4 and walk.csv; docs/evaluation.md lists the columns."
        )
    return found


def read_labelled(video: Path, table: Path) -> LabelledClip:
    """Reads a video and the CSV of its true motion.

    Every frame is read, whatever rate the file states, as the table has a row for each pair.

    Raises:
        UserError: If either file cannot be read, or the rows do not match the frames in number.
    """
    true = _read_truth(table)
    rows = len(next(iter(true.values())))
    frames, size = [], None
    for _, load in itertools.islice(decode(video), rows + 2):
        image = load()
        scale = min(LONGEST_SIDE / max(image.size), 1)
        size = size or [max(round(side * scale), 1) for side in image.size]
        frames.append(np.asarray(resize_image(image, *size)))
    if len(frames) != rows + 1:
        count = len(frames) if len(frames) <= rows else "more"
        raise UserError(
            f"{table}: its {rows} rows need {rows + 1} frames, but {video.name} has {count}. Give "
            "one row for each pair of neighbouring frames."
        )
    return LabelledClip(video.name.partition(".")[0], np.stack(frames), true)


def world_clips(count: int, cover: float) -> Iterator[LabelledClip]:
    """Renders test scenes in which the camera moves.

    Args:
        count: The number of clips to yield.
        cover: The least fraction of every frame that moving objects must fill.
    """
    scenes = ((i, truth.geometry("test", i, WORLD_FRAMES)) for i in itertools.count())
    covered = ((i, x) for i, x in scenes if x.mover_areas.sum(axis=1).min() >= cover)
    for index, scene in itertools.islice(covered, count):
        # The frames are stretched back to square pixels, which the baselines assume.
        width, height = (WORLD_SIZE * scene.focal_lengths[0].max() / scene.focal_lengths[0]).round()
        squashed = render_clip("test", index, WORLD_FRAMES, WORLD_SIZE).frames
        frames = [resize_image(Image.fromarray(x), int(width), int(height)) for x in squashed]
        true = dict(camera=truth.camera_motion(scene), object=truth.object_motion(scene)[:, :2])
        yield LabelledClip("world", np.array(frames), true)


def _read_truth(path: Path) -> dict[str, np.ndarray]:
    """Reads a CSV into the motion of the "camera" [S, 6], the "object" [S, 2] or both."""
    try:
        lines = path.read_text("utf-8-sig").strip().splitlines() or [""]
        delimiter = max(",;\t", key=lines[0].count)
        header, *rows = (row for row in csv.reader(lines, delimiter=delimiter) if any(row))
    except (OSError, ValueError, csv.Error) as error:
        raise UserError(f"{path}: cannot be read as a table. Save it as CSV in UTF-8.") from error
    names = [name.strip().lower() for name in header]
    if "camera_right" not in names and "object_right" not in names:
        # Columns without a prefix are the camera's if they include a rotation.
        subject = "camera" if set(ROTATIONS) & set(names) else "object"
        names = [f"{subject}_{name}" for name in names]
    found = {}
    for subject, columns in COLUMNS.items():
        wanted = [f"{subject}_{name}" for name in columns]
        if set(wanted) <= set(names):
            found[subject] = [names.index(name) for name in wanted]
    if not found or not 0 < len(rows) < MAX_FRAMES:
        raise UserError(
            f"{path}: needs 1 to {MAX_FRAMES - 1:,} rows under the camera's columns "
            f"({', '.join(COLUMNS['camera'])}) or an object's (right, down)."
        )
    try:
        return {subject: _parse_columns(rows, indices) for subject, indices in found.items()}
    except (IndexError, ValueError) as error:
        raise UserError(
            f"{path}: has a short row, or a cell that is not a number. Leave unknown ones empty."
        ) from error


def _parse_columns(rows: list[list[str]], indices: list[int]) -> np.ndarray:
    """Returns these columns of a CSV's rows as floats, with NaN for an empty cell."""
    cells = []
    for row in rows:
        # A comma that is still in a cell was not the delimiter, so it is a decimal comma.
        cells.append([row[i].strip().replace(",", ".") or "nan" for i in indices])
    return np.array(cells, float)
