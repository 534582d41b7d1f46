"""The results of probing a run, which its work directory keeps task by task.

A result holds only for the weights that were probed, so it carries their digest. Results from the
first release have none, and are matched by their step.
"""

import collections
import dataclasses
import io
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sdm_jax.errors import UNREADABLE, NewerFormatError, check_format
from sdm_jax.files import write_atomically

HEADLINE_BASELINES = ("cls_concat", "mean_diff")

FORMAT_VERSION = 1
FOLDER = "probe_results"

log = logging.getLogger(__name__)


class Score(NamedTuple):
    """The score of one descriptor on one task, which is a row of probes.json.

    Attributes:
        task: The task's name.
        descriptor: The name of the descriptor that the probe read.
        frames: The length of the clips.
        headline: Whether `frames` is the task's standard clip length.
        metric: Either "mse", where lower is better and 1 is about chance, or "accuracy" in percent.
        best: The best test score of any learning rate and epoch, which is what the paper reports.
        validated: The test score of the learning rate and epoch that did best on validation.
        low: The lower end of the 95% bootstrap interval of `validated`.
        high: The upper end of that interval.
        validation: The validation score of that learning rate and epoch. Tune by this one.
    """

    task: str
    descriptor: str
    frames: int
    headline: bool
    metric: str
    best: float
    validated: float
    low: float
    high: float
    validation: float


class Summary(NamedTuple):
    """The mean of one score over several runs, with its sample standard deviation."""

    task: str
    descriptor: str
    frames: int
    headline: bool
    metric: str
    runs: int
    best: float
    best_deviation: float
    validated: float
    validated_deviation: float


class Sample(NamedTuple):
    """A test clip, with its true and predicted targets."""

    name: str
    frames: np.ndarray  # uint8 [T, H, W, 3]
    truth: np.ndarray  # [K]; empty for a classification task
    predicted: np.ndarray


@dataclasses.dataclass(frozen=True)
class TaskResult:
    """The scores, predictions and example clips from probing one task."""

    name: str
    token: str
    components: Sequence[str]
    notes: Sequence[str]
    train_clips: int
    test_clips: int
    scores: Sequence[Score]
    # These are the test targets [M, K] and the validated probe's predictions from `token` at the
    # standard clip length, in the targets' own units. Both are None for a classification task.
    truth: np.ndarray | None
    predicted: np.ndarray | None
    samples: Sequence[Sample]
    probe: np.ndarray | None = None  # The weights [D + 1, K] behind `predicted` end in the bias.
    axes: str = "camera"  # The targets are in "camera" or "world" axes.
    unit: str = ""  # The targets' lengths are in this unit.


@dataclasses.dataclass(frozen=True)
class Results:
    """The results of every task that was probed on one run."""

    tasks: Sequence[TaskResult]
    skipped: dict[str, str]  # This maps each skipped task to the reason.

    @property
    def scores(self) -> list[Score]:
        return [score for task in self.tasks for score in task.scores]


def summarise(runs: Sequence[Results]) -> list[Summary]:
    """Summarises each score that all the runs have. Fewer than two runs give no summaries."""
    groups = collections.defaultdict(list)
    for run in runs:
        for score in run.scores:
            key = (score.task, score.descriptor, score.frames, score.headline, score.metric)
            groups[key].append((score.best, score.validated))
    summaries = []
    for key, values in groups.items():
        if len(values) == len(runs) > 1:
            best, validated = np.mean(values, axis=0).tolist()
            best_std, validated_std = np.std(values, axis=0, ddof=1).tolist()
            summaries.append(Summary(*key, len(runs), best, best_std, validated, validated_std))
    return summaries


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
    except UNREADABLE:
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
