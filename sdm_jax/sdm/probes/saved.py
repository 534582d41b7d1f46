"""Keeps each task's result in the work directory, so tasks can be probed at different times.

A result holds only for the weights that were probed, so it carries their digest. Results from the
first release have none, and are matched by their step.
"""

import dataclasses
import io
import json
import logging
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from sdm_jax.errors import MALFORMED, NewerFormatError, check_format
from sdm_jax.files import write_atomically
from sdm_jax.sdm.probes.results import Sample, Score, TaskResult

FORMAT_VERSION = 1
FOLDER = "probe_results"

log = logging.getLogger(__name__)


def save(workdir: Path, step: int, result: TaskResult, model: str | None = None) -> None:
    """Saves the result of probing the weights of `step`, whose digest is `model`."""
    fields = dataclasses.asdict(result)
    frames = np.array([sample.frames for sample in result.samples], np.uint8)
    fields["samples"] = [(x.name, x.truth, x.predicted) for x in result.samples]
    about = dict(format=FORMAT_VERSION, step=step, model=model, result=fields)
    text = json.dumps(about, default=np.ndarray.tolist).encode()
    buffer = io.BytesIO()
    np.savez_compressed(buffer, about=np.frombuffer(text, np.uint8), frames=frames)
    write_atomically(workdir / FOLDER / f"{result.name}.npz", buffer.getvalue())


def restore_all(workdir: Path, step: int, model: str | None = None) -> list[TaskResult]:
    """Returns the result of every task that `restore` accepts, in the order of their names."""
    return [result for task in _tasks(workdir) if (result := restore(workdir, step, task, model))]


def restore(workdir: Path, step: int, task: str, model: str | None = None) -> TaskResult | None:
    """Returns the task's saved result, or None if it is missing, damaged or for other weights.

    The result must be from `step`, and must have the digest `model` if both digests are known.
    """
    found = _read(workdir, task)
    if not found:
        return None
    probed_step, digest, result = found
    if probed_step != step:
        return None
    if model and digest and digest != model:
        log.info("%s: %s was probed on other weights, so that is left out.", workdir, task)
        return None
    return result


def mark_stale_after(workdir: Path, step: int) -> None:
    """Marks results that have no digest as being of other weights, if they follow `step`.

    Training from `step` makes new weights for the later steps, which those results would match.
    """
    for task in _tasks(workdir):
        if found := _read(workdir, task):
            probed_step, digest, result = found
            if probed_step > step and not digest:
                save(workdir, probed_step, result, model="replaced")


def _tasks(workdir: Path) -> list[str]:
    return sorted(path.stem for path in (workdir / FOLDER).glob("[a-z]*.npz"))


def _read(workdir: Path, task: str) -> tuple[int, str | None, TaskResult] | None:
    """Returns the step, model digest and result, or None if the file is missing or damaged."""
    if not (path := workdir / FOLDER / f"{task}.npz").exists():
        return None
    try:
        with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as file:
            about = json.loads(file["about"].tobytes())
            check_format(path, about["format"], FORMAT_VERSION)
            return about["step"], about.get("model"), _result(about["result"], file["frames"])
    except NewerFormatError:
        raise
    except (OSError, EOFError, *MALFORMED, zipfile.BadZipFile, zlib.error):
        log.warning("%s: is damaged, and is left out. `sdm probe` writes it again.", path)
        return None


def _result(fields: dict[str, Any], clips: np.ndarray) -> TaskResult:
    """Rebuilds a result from its JSON fields and the frames of its sample clips."""
    fields["scores"] = list(map(Score._make, fields["scores"]))
    fields["samples"] = [
        Sample(name, frames, *map(np.array, motion))
        for (name, *motion), frames in zip(fields["samples"], clips, strict=True)
    ]
    for key in ("truth", "predicted", "probe"):
        fields[key] = fields[key] and np.array(fields[key])
    return TaskResult(**fields)
