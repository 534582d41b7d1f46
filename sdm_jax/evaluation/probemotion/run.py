"""Runs ProbeMotion on trained runs, and writes their scores and reports."""

import copy
import json
import logging
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from sdm_jax.config import flatten
from sdm_jax.data.sources import leakage
from sdm_jax.errors import AbsentError, UserError
from sdm_jax.evaluation import views
from sdm_jax.evaluation.calibration.calibrate import calibrate
from sdm_jax.evaluation.probemotion import external, table
from sdm_jax.evaluation.probemotion.evaluate import Evaluator
from sdm_jax.evaluation.probemotion.report import write_report
from sdm_jax.evaluation.probemotion.tasks import registry
from sdm_jax.files import absolute, named_errors, write_atomically
from sdm_jax.reporting import maps
from sdm_jax.reporting.page import REPORT
from sdm_jax.reporting.terminal import stage
from sdm_jax.sdm import loading, probe_results
from sdm_jax.sdm.probe_results import Results, Score, Summary, summarise
from sdm_jax.sdm.trained import Encoder
from sdm_jax.training.metrics import read_metrics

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

log = logging.getLogger(__name__)


def run(config: ConfigDict, workdir: Sequence[Path], extract: bool) -> int:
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
    names = registry.chosen(config)
    external.check_folder(config.probe.descriptors, registry.TASKS)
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
        print(f"\n{folder} at step {model.step}\n{table.format_results(results)}")
        probed.append((report_args, pictures))
        failures += failed

    if not differing and (summary := summarise([report_args[-1] for report_args, _ in probed])):
        _write_json(folders[0] / SUMMARY, summary)
        print(table.format_summary(summary))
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
                probe_results.save(
                    folder, step, evaluate(registry.build(name, evaluate.config)), digest
                )
        except UserError as error:
            skipped[name] = str(error)
            if not isinstance(error, AbsentError):
                failed.append(name)
    if len(skipped) == len(names):
        name = (failed or names)[0]
        raise UserError(f"No task could run. {name}: {skipped[name]}")
    restored = [probe_results.restore(folder, step, name, digest) for name in registry.TASKS]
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
