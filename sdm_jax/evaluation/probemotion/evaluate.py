"""Runs ProbeMotion on trained runs: it scores every descriptor, and writes their reports."""

import copy
import dataclasses
import functools
import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from sdm_jax.config import flatten
from sdm_jax.data import feeds, prepare
from sdm_jax.data.sources import leakage
from sdm_jax.data.sources.source import Notes
from sdm_jax.data.store import Store
from sdm_jax.errors import AbsentError, UserError
from sdm_jax.evaluation import views
from sdm_jax.evaluation.calibration.calibrate import calibrate
from sdm_jax.evaluation.probemotion import tables
from sdm_jax.evaluation.probemotion.descriptors import (
    CLIPS,
    ClipKey,
    Describer,
    check_folder,
    describe_by_scr4tch,
    list_clips,
    read_external,
)
from sdm_jax.evaluation.probemotion.report import write_report
from sdm_jax.evaluation.probemotion.scoring import Scorer
from sdm_jax.evaluation.probemotion.task import Example, Task, balance_classes
from sdm_jax.evaluation.probemotion.tasks import TASKS, build, chosen
from sdm_jax.files import absolute, as_path, named_errors, write_atomically
from sdm_jax.reporting import maps
from sdm_jax.reporting.page import REPORT
from sdm_jax.reporting.terminal import stage
from sdm_jax.scenes.targets import OBJECT
from sdm_jax.scr4tch import trained
from sdm_jax.sdm import loading, probe_results
from sdm_jax.sdm.model import init_params
from sdm_jax.sdm.probe_results import (
    HEADLINE_BASELINES,
    Results,
    Sample,
    Score,
    Summary,
    TaskResult,
    summarise,
)
from sdm_jax.sdm.trained import Encoder
from sdm_jax.training.metrics import read_metrics
from sdm_jax.training.step import op_by_op

SCORES, SUMMARY = "probes.json", "probes_summary.json"
# Runs whose configs differ in a key that starts with one of these are not seeds of one experiment.
EXPERIMENT = (
    "steps",
    "batch_size",
    "learning_rate",
    "optimizer.",
    "model.",
    "initialisation.",
    "loss.",
    "features.",
    "data.frames",
    "data.mix",
    "data.kinds",
)
SAMPLES = 4
PAPER_EPOCHS = 100
BALANCED = "Balancing by class"  # A note that starts so marks the results of a balanced task.

log = logging.getLogger(__name__)


class Evaluator:
    """Scores a trained model and its baselines on each task that it is called with.

    Args:
        config: The config that says where the data is and how to probe.
        run: The trained model.
        workdir: The run's folder, where the list of each task's clips is written.
        extract: Whether to extract all the clips that the store lacks, however many they are.
    """

    def __init__(self, config: ConfigDict, run: Encoder, workdir: Path, extract: bool) -> None:
        self.config, self.run, self.workdir, self._extract = config, run, workdir, extract
        in_step = run.config.data.feed == "frames"
        self._backbone = run.backbone.with_dtype(
            run.config.features.dtype if in_step else "float32"
        )
        key = jax.random.key(run.config.seed)
        self._untrained = op_by_op(functools.partial(init_params, run.model), key)
        scr4tch_run = config.probe.get("scr4tch")
        self._scr4tch = trained.load(as_path(scr4tch_run)) if scr4tch_run else None
        # Neighbouring tasks, such as camera and object, often share their clips.
        self._tokens = functools.lru_cache(maxsize=1)(self._compute_tokens)

    def __call__(self, task: Task) -> TaskResult:
        """Fits and scores the task's probes, and gathers what the report shows of them."""
        config, run = self._with_feed(task), self.run
        encoded = config.data.feed == "features"
        features = (run.backbone if encoded else None, run.projection if encoded else None)
        if self._extract:
            for line in prepare.extract(config, task.sources, *features):
                log.warning("Skipped %s", line)
        store = prepare.prepare(config, task.sources, *features, "sdm probe --extract")
        task = with_stored_examples(task, store)
        scorer = Scorer(task, config.probe.epochs)
        listing = list_clips(scorer.clips, task.frames, config.features.fps)
        path = self.workdir / CLIPS / f"{task.name}.json"
        write_atomically(path, json.dumps(listing).encode())

        longest = 1 + min(clip.last for clip in scorer.clips)
        lengths = sorted({task.frames, *(n for n in config.probe.frames if n <= longest)})
        describer, tokens = self._tokens(
            store.folder, tuple(scorer.clips), tuple(lengths), task.frames
        )
        others = self._other_descriptors(task, describer, scorer.clips, lengths)
        descriptors = itertools.chain(others, tokens)
        with tqdm(descriptors, f"Probing {task.name}", unit="descriptor", mininterval=1) as bar:
            scores = [scorer.score(*descriptor) for descriptor in bar]

        truth, predicted, probe = None, None, None
        if not task.problems[0].classes:
            (own,) = (x for name, n, x in tokens if name == task.token and n == task.frames)
            truth = np.array([example.target for example in task.problems[0].test])
            fitted = scorer.fits(own)[0]
            predicted, probe = fitted.predicted, fitted.probe
        notes = list(task.notes)
        if config.probe.epochs != PAPER_EPOCHS:
            notes.append(
                f"Probes had {config.probe.epochs} epochs, not the paper's {PAPER_EPOCHS}."
            )
        axes = config.probe.object_axes if task.components == OBJECT else "camera"
        if axes == "world":
            notes.append("Targets are in the world's axes, not the camera's.")
        if too_long := [str(n) for n in config.probe.frames if n > longest]:
            notes.append(f"Not run with {', '.join(too_long)} frames: some clips have {longest}.")
        return TaskResult(
            name=task.name,
            token=task.token,
            components=task.components,
            notes=notes,
            train_clips=len({x[:3] for problem in task.problems for x in problem.train}),
            test_clips=len({x[:3] for problem in task.problems for x in problem.test}),
            scores=scores,
            truth=truth,
            predicted=predicted,
            samples=list(self._samples(task, predicted)),
            probe=probe,
            axes=axes,
            unit=task.unit,
        )

    def _with_feed(self, task: Task) -> ConfigDict:
        """Returns the config of the task's store, which holds features only if they cost little."""
        config = copy.deepcopy(self.config)
        if config.data.feed == feeds.AUTO:
            folder = feeds.store_folder(config, "features")
            cheap = self.run.config.data.feed == "features" and (
                all((folder / source.name).is_dir() for source in task.sources)
                or feeds.fit_in_memory(
                    prepare.feature_bytes(config, task.sources, self.run.backbone)
                )
            )
            config.data.feed = "features" if cheap else "frames"
        if config.data.feed == "frames":
            config.features.projection = 0
        config.data.skip_cuts = False  # A task's clips are given, so nothing need look for cuts.
        return config

    def _compute_tokens(
        self, folder: Path, clips: Sequence[ClipKey], lengths: Sequence[int], standard: int
    ) -> tuple[Describer, list[tuple[str, int, np.ndarray]]]:
        """Returns the clips' reader, and each token descriptor's name, length and values [M, D].

        The trained model runs at each of `lengths`, and the untrained one at `standard` alone.
        """
        wanted = [(self.run.params, frames) for frames in lengths]
        wanted.append((self._untrained, standard))
        describer = Describer(Store.open(folder), clips, self._backbone, self.run.projection)
        *learned, untrained = describer.tokens(self.run.model, wanted)
        descriptors = []
        for frames, tokens in zip(lengths, learned, strict=True):
            descriptors += [(name, frames, x) for name, x in tokens.items()]
        descriptors += [(f"untrained_{name}", standard, x) for name, x in untrained.items()]
        return describer, descriptors

    def _other_descriptors(
        self, task: Task, describer: Describer, clips: Sequence[ClipKey], lengths: Sequence[int]
    ) -> Iterator[tuple[str, int, np.ndarray]]:
        """Yields the descriptors of external models, of Scr4tch and of the frozen backbone."""
        if folder := self.config.probe.descriptors:
            for name, x in read_external(Path(folder).expanduser(), task.name, clips):
                yield name, task.frames, x
        if self._scr4tch:
            found = describe_by_scr4tch(
                self._scr4tch, task.sources, clips, task.frames, self.config.features
            )
            yield from ((name, task.frames, x) for name, x in found.items())
        for name, x in describer.baselines(task.frames):
            # The headline baselines read only the last pair, so they are the same at every length.
            for frames in lengths if name in HEADLINE_BASELINES else [task.frames]:
                yield name, frames, x

    def _samples(self, task: Task, predicted: np.ndarray | None) -> Iterator[Sample]:
        """Yields evenly spaced test clips for the report. Their scores play no part in that."""
        test, features = task.problems[0].test, self.config.features
        shown = np.unique(np.linspace(0, len(test) - 1, SAMPLES, dtype=int))
        names = {test[i].video for i in shown}
        videos = {(s.name, video.name): video for s in task.sources for video in s.find(names)}
        for i in shown:
            source, name, last, target, _ = test[i]
            try:
                stream = videos[source, name].frames(features.fps, features.image_size)
                frames = np.stack(list(itertools.islice(stream, last + 1 - task.frames, last + 1)))
            except UserError:  # Videos may be deleted once their features are stored.
                continue
            if predicted is None:
                yield Sample(name, frames, np.empty(0), np.empty(0))
            else:
                yield Sample(name, frames, np.asarray(target), np.asarray(predicted[i]))


def with_stored_examples(task: Task, store: Store) -> Task:
    """Returns the task without the examples whose frames the store lacks, balanced if it asks.

    The task's notes then count and name the videos that were left out.
    """
    tables = [store.table(source.name) for source in task.sources]
    frames = {}
    for table in tables:
        for video, count in zip(table.names, table.frames, strict=True):
            frames[table.source, video] = count
    notes = Notes(task.name)

    def stored(example: Example) -> bool:
        if task.frames - 1 <= example.last < frames.get(example[:2], 0):
            return True
        cause = "are too short" if example[:2] in frames else "are missing or unreadable"
        notes.add(f"videos left out because they {cause}", example.video)
        return False

    problems, balanced = [], []
    for problem in task.problems:
        train = list(filter(stored, problem.train))
        test = list(filter(stored, problem.test))
        if task.balance_stored:
            before = f"{len(train):,} training and {len(test):,} test"
            train, test = balance_classes(train), balance_classes(test)
            balanced.append(f"{BALANCED} kept {len(train):,} and {len(test):,} of {before} clips.")
        problems.append(problem._replace(train=train, test=test))
    lines = [*task.notes, *notes.lines(), *balanced]
    return dataclasses.replace(task, problems=problems, notes=lines)


def probe(config: ConfigDict, workdir: Sequence[Path], extract: bool) -> int:
    """Probes each run, prints its scores, and writes them and its report into its folder.

    For several seeds, it also writes the means of their scores into the first run's folder.

    Args:
        config: The config that says where the data is and what to probe.
        workdir: The folders of the runs.
        extract: Whether to extract all the features that the store lacks, however many they are.

    Returns:
        The exit status, 0.

    Raises:
        UserError: If no task could run, or if a task's data is there but cannot be used. The other
            tasks still run before that is raised.
    """
    names = chosen(config)
    check_folder(config.probe.descriptors, TASKS)
    folders = list({absolute(folder): folder for folder in workdir}.values())
    if differing := differing_keys([loading.read_run(folder)["config"] for folder in folders]):
        log.info("The runs differ in %s, so they get no mean.", ", ".join(differing))

    probed, failures = [], []
    for folder in folders:
        with stage(f"Loading {folder}"):
            model = loading.load_run(folder)
            tests = leakage.probe_test_videos(config, strict=False)  # Each task names its faults.
            leakage.check_not_trained_on(model.config, tests)
            evaluate = Evaluator(_as_trained(config, model.config), model, folder, extract)
        with named_errors(folder, "--workdir"):
            results, failed = _probe(evaluate, names)
            shown = ConfigDict(model.config.to_dict() | dict(probe=config.probe.to_dict()))
            metrics = [row for row in read_metrics(folder) if row["step"] <= model.step]
            name = absolute(folder).name
            report_args = (folder / REPORT, name, shown, model.step, metrics, results)
            _write_json(folder / SCORES, results.scores)
            with stage("Writing the report"):
                pictures = _pictures(model, results)
                write_report(*report_args, pictures=pictures)
        if any(task.name.startswith("world_") for task in results.tasks):
            calibrate(evaluate.config, folder)  # The model's table then comes from those scenes.
        print(f"\n{folder} at step {model.step}\n{tables.format_results(results)}")
        probed.append((report_args, pictures))
        failures += failed

    if not differing and (summary := summarise([report_args[-1] for report_args, _ in probed])):
        _write_json(folders[0] / SUMMARY, summary)
        print(tables.format_summary(summary))
        with stage("Adding the means to the reports"):
            for report_args, pictures in probed:
                write_report(*report_args, summary, pictures)
    print("", *(f"The report is {folder / REPORT}" for folder in folders), sep="\n")
    if failures:
        raise UserError(f"{' and '.join(dict.fromkeys(failures))} failed, as listed above.")
    return 0


def differing_keys(configs: Sequence[dict]) -> list[str]:
    """Returns the keys that keep runs with these configs from being seeds of one experiment."""
    first, *others = map(flatten, configs)
    keys = [key for key in first if any(other.get(key) != first[key] for other in others)]
    return [key for key in keys if key.startswith(EXPERIMENT)]


def _as_trained(config: ConfigDict, trained: ConfigDict) -> ConfigDict:
    """Returns a copy of `config` with the settings of the model's input taken from the run.

    `config` still says where the data is and what to probe.
    """
    config = copy.deepcopy(config)
    config.features.update(trained.features)
    config.data.frames = trained.data.frames
    return config


def _probe(evaluate: Evaluator, names: Sequence[str]) -> tuple[Results, list[str]]:
    """Runs and saves the named tasks, and returns all results and the names of failed tasks.

    The results include those that earlier probes of the same weights saved for other tasks. A task
    whose data is absent is skipped, but has not failed.
    """
    folder, step, digest = evaluate.workdir, evaluate.run.step, evaluate.run.digest
    skipped, failed = {}, []
    for i, name in enumerate(names, 1):
        try:
            with stage(f"Task {i} of {len(names)}: {name}"):
                probe_results.save(folder, step, evaluate(build(name, evaluate.config)), digest)
        except UserError as error:
            skipped[name] = str(error)
            if not isinstance(error, AbsentError):
                failed.append(name)
    if len(skipped) == len(names):
        name = (failed or names)[0]
        raise UserError(f"No task could run. {name}: {skipped[name]}")
    restored = [probe_results.restore(folder, step, name, digest) for name in TASKS]
    tasks = [task for task in restored if task]
    for name in skipped.keys() & {task.name for task in tasks}:
        skipped[name] += " Its scores are from an earlier probe of these weights."
    return Results(tasks, skipped), failed


def _pictures(model: Encoder, results: Results) -> dict[str, bytes]:
    """Draws the model's predictions on the first sample clip, and returns JPEGs by caption.

    The second sample clip, if there is one, gives the frame to swap with.
    """
    clips = [sample.frames for task in results.tasks for sample in task.samples]
    if not clips:
        return {}
    other_frame = clips[1][0] if len(clips) > 1 else None
    pages = views.figures(model, clips[0], other_frame)
    return {views.CAPTIONS[name]: maps.encoded(page, "JPEG") for name, page in pages.items()}


def _write_json(path: Path, rows: Sequence[Score] | Sequence[Summary]) -> None:
    write_atomically(path, json.dumps([row._asdict() for row in rows], indent=1).encode())
