"""Lets other models take part in ProbeMotion through files.

A probe writes the list of each task's clips. A user computes descriptors for those clips with any
model, and saves them as FOLDER/NAME/TASK.npz, from where the next probe reads them.
"""

import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sdm_jax.errors import UserError
from sdm_jax.evaluation.probemotion.descriptors import ClipKey

CLIPS = "probe_clips"


def list_clips(clips: Sequence[ClipKey], frames: int, fps: float) -> list[dict[str, Any]]:
    """Describes each clip for JSON, with its frames' times in seconds from the video's first."""
    return [
        dict(
            id=_id(clip),
            source=clip.source,
            video=clip.video,
            times=[t / fps for t in range(clip.last + 1 - frames, clip.last + 1)],
        )
        for clip in clips
    ]


def check_folder(setting: str, tasks: Iterable[str]) -> None:
    """Raises a UserError if a folder is set, but holds descriptors for none of these tasks."""
    folder = Path(setting).expanduser()
    if setting and not any(any(folder.glob(f"*/{task}.npz")) for task in tasks):
        raise UserError(
            f"{folder}: holds no descriptors. Give config.probe.descriptors a folder of "
            "NAME/TASK.npz files, such as my_model/dl3dv.npz."
        )


def read_external(
    folder: Path, task: str, clips: Sequence[ClipKey]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the name and the descriptors [M, D] of each model that has a file for the task.

    Raises:
        UserError: If a file is unreadable, or lacks a finite descriptor for one of the M clips.
    """
    for path in sorted(folder.glob(f"*/{task}.npz")):
        advice = f"Save `ids` [M] and `descriptors` [M, D] for the clips in {CLIPS}/{task}.json."
        try:
            with np.load(path, allow_pickle=False) as file:
                ids, values = file["ids"].astype(str).tolist(), file["descriptors"].astype("f4")
        except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise UserError(f"{path}: cannot be read ({error}). {advice}") from error
        if values.ndim != 2 or len(values) != len(ids) or not values.size:
            raise UserError(f"{path}: has descriptors {values.shape} for {len(ids)} ids. {advice}")
        finite = np.isfinite(values).all(axis=1)
        rows = {name: row for row, name in enumerate(ids) if finite[row]}
        if missing := [name for name in map(_id, clips) if name not in rows]:
            raise UserError(
                f"{path}: has no finite descriptor for {len(missing)} clips, such as "
                f"{missing[0]}. {advice}"
            )
        yield f"external_{path.parent.name}", values[[rows[_id(clip)] for clip in clips]]


def _id(clip: ClipKey) -> str:
    return f"{clip.source}/{clip.video}@{clip.last}"
