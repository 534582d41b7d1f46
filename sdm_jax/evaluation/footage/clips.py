"""Loads clips whose motion is known: videos with a CSV beside them, or rendered natural scenes.

Axes: T frames, S = T - 1 transitions or rows of a table, H and W pixels.
"""

import difflib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from sdm_jax.data.sources.folder import find_videos
from sdm_jax.data.tables import folded, is_missing, read_sheet
from sdm_jax.errors import UserError, named
from sdm_jax.scenes.world import truth
from sdm_jax.scenes.world.clips import render_clip
from sdm_jax.sdm.run_readouts import ROTATIONS, TRANSLATIONS
from sdm_jax.video.decoding import decode
from sdm_jax.video.images import resize_image

LONGEST_SIDE = 512  # Larger frames are scaled down to this many pixels.
WORLD_FRAMES, WORLD_SIZE = 3, 224

COLUMNS = dict(camera=(*TRANSLATIONS, *ROTATIONS), object=TRANSLATIONS[:2])
MAX_FRAMES = 5_000  # One video may have at most this many frames.
_OF_A_CAMERA = re.compile("forward|yaw|pitch|roll")
_BESIDE_MOTION = ("", "video", "start_s", "end_s", "cut", "readable")  # as from `sdm embed`
_NEEDED = f"the camera's columns ({', '.join(COLUMNS['camera'])}) or an object's (right, down)"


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
    true = read_truth(table)
    rows = len(true.lines)
    frames, size = [], None
    for _, load in itertools.islice(decode(video), rows + 2):
        image = load()
        scale = min(LONGEST_SIDE / max(image.size), 1)
        size = size or [max(round(side * scale), 1) for side in image.size]
        frames.append(np.asarray(resize_image(image, size[::-1])))
    pairs = len(frames) - 1
    if not 0 < pairs <= rows or any(x not in true.empty for x in true.lines[pairs:]):
        count = len(frames) if pairs <= rows else "more"
        empty = f" Line {true.empty[0]} is empty, and counts as unknown." if true.empty else ""
        raise UserError(
            f"{table}: its {rows} rows need {rows + 1} frames, but {video.name} has {count}. Give "
            f"one row for each pair of neighbouring frames.{empty}"
        )
    motion = {subject: x[:pairs] for subject, x in true.motion.items()}
    return LabelledClip(video.name.partition(".")[0], np.stack(frames), motion)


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
        frames = [resize_image(Image.fromarray(x), (int(height), int(width))) for x in squashed]
        true = dict(camera=truth.camera_motion(scene), object=truth.object_motion(scene)[:, :2])
        yield LabelledClip("world", np.array(frames), true)


class Truth(NamedTuple):
    """A table of true motion.

    Attributes:
        motion: That of the "camera" [S, 6], the "object" [S, 2] or both. NaN means unknown.
        lines: The line of each row.
        empty: The lines of the rows whose cells are all empty.
    """

    motion: dict[str, np.ndarray]
    lines: list[int]
    empty: list[int]


def read_truth(path: Path) -> Truth:
    """Reads a table, and raises UserError if its columns or its numbers are in any doubt."""
    with named(path):
        sheet = read_sheet(path)
        headers = ((line, _columns(row)) for line, row in sheet.rows.items())
        top, found = next((x for x in headers if x[1]), (0, {}))
        if not found or not 0 < len(rows := sheet.below(top)) < MAX_FRAMES:
            raise UserError(f"needs 1 to {MAX_FRAMES - 1:,} rows under {_NEEDED}.")
        used = [i for indices in found.values() for i in indices]
        for line, row in rows.items():
            if any(row) and len(sheet.rows[line]) <= max(used):
                raise UserError(f"line {line}: has too few cells. Leave unknown ones empty.")
        cells = {(line, i): row[i] for line, row in rows.items() for i in used}
        numbers = sheet.numbers({at: x for at, x in cells.items() if not is_missing(x)})
    motion = {
        subject: np.array([[numbers.get((line, i), np.nan) for i in indices] for line in rows])
        for subject, indices in found.items()
    }
    return Truth(motion, list(rows), [line for line, row in rows.items() if not any(row)])


def _columns(row: list[str]) -> dict[str, list[int]]:
    """Returns the indices of each subject's columns, or nothing if the row is not a header.

    Raises:
        UserError: If a subject has only some of its columns, or one of them twice.
    """
    names = [re.sub("[ -]", "_", folded(cell)) for cell in row]
    bare = [x for x in names if not x.startswith(tuple(COLUMNS)) and x not in _BESIDE_MOTION]
    # Columns without a prefix are an object's only if nothing suggests a camera.
    like_camera = any(map(_OF_A_CAMERA.match, bare)) or len(bare) >= len(COLUMNS["camera"])
    owner = "camera" if like_camera or "object_right" in names else "object"
    if f"{owner}_right" not in names:
        names = [f"{owner}_{x}" if x in bare else x for x in names]
    found = {}
    for subject, columns in COLUMNS.items():
        wanted = [f"{subject}_{name}" for name in columns]
        if sum(map(bool, row)) < 2 or not any(
            difflib.get_close_matches(name, names, cutoff=0.9) for name in wanted
        ):
            continue
        if wrong := [x for x, name in zip(columns, wanted, strict=True) if names.count(name) != 1]:
            raise UserError(
                f"needs exactly one column each for the {subject}'s {', '.join(wrong)}, but its "
                f"header is {', '.join(filter(None, row))}. Correct that. The prefixes camera_ "
                "and object_ say whose motion a column holds."
            )
        found[subject] = [names.index(name) for name in wanted]
    return found
