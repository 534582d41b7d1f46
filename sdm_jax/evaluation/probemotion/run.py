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
from sdm_jax.evaluation.probemotion import external, table
from sdm_jax.evaluation.probemotion.evaluate import Evaluator
from sdm_jax.evaluation.probemotion.report.writing import write_report
from sdm_jax.evaluation.probemotion.tasks import registry
from sdm_jax.files import absolute, named_errors, write_atomically
from sdm_jax.reporting import maps
from sdm_jax.reporting.page import REPORT
from sdm_jax.sdm import loading, views
from sdm_jax.sdm.probes import saved
from sdm_jax.sdm.probes.results import Results, Score, Summary, summarise
from sdm_jax.sdm.trained import Encoder
from sdm_jax.training.metrics import read_metrics

SCORES, SUMMARY = "probes.json", "probes_summary.json"
# Runs that differ in these are not seeds of one experiment.
EXPERIMENT = (
    *("steps", "batch_size", "learning_rate", "optimizer.", "model.", "loss.", "features."),
    *("data.frames", "data.mix", "data.kinds"),
)

log = logging.getLogger(__name__)


def run(config: ConfigDict, workdir: Sequence[Path], extract: bool) -> int:
    """Fails if a task's data is there but cannot be used. The other tasks still run."""
    names = registry.chosen(config)
    external.check_folder(config.probe.descriptors, registry.TASKS)
    folders = list({absolute(folder): folder for folder in workdir}.values())
    _compare([loading.read_run(folder)["config"] for folder in folders])

    probed, failures = [], []
    for folder in folders:
        model = loading.load_run(folder)
        leakage.warn_if_trained_on(model.config, leakage.probe_test_videos(config))
        evaluate = Evaluator(_as_trained(config, model.config), model, folder, extract)
        with named_errors(folder, "--workdir"):
            results, failed = _probe(evaluate, names)
            shown = ConfigDict(model.config.to_dict() | dict(probe=config.probe.to_dict()))
            metrics = [row for row in read_metrics(folder) if row["step"] <= model.step]
            page = (folder / REPORT, absolute(folder).name, shown, model.step, metrics, results)
            _write(folder / SCORES, results.scores)
            pictures = _pictures(model, results)
            write_report(*page, pictures=pictures)
        print(f"\n{folder} at step {model.step}\n{table.format_results(results)}")
        probed.append((page, pictures))
        failures += failed

    if summary := summarise([page[-1] for page, _ in probed]):
        _write(folders[0] / SUMMARY, summary)
        print(table.format_summary(summary))
        for page, pictures in probed:
            write_report(*page, summary, pictures)
    print("", *(f"The report is {folder / REPORT}" for folder in folders), sep="\n")
    if failures:
        raise UserError(f"{' and '.join(dict.fromkeys(failures))} failed, as listed above.")
    return 0


def _compare(configs: Sequence[dict]) -> None:
    first, *others = map(flatten, configs)
    keys = [key for key in first if any(other.get(key) != first[key] for other in others)]
    if keys := [key for key in keys if key.startswith(EXPERIMENT)]:
        log.warning("The runs differ in %s, so their mean is not one over seeds.", ", ".join(keys))


def _as_trained(config: ConfigDict, trained: ConfigDict) -> ConfigDict:
    """The config says where the data is and what to probe. The run says what its model reads."""
    config = copy.deepcopy(config)
    config.features.update(trained.features)
    config.data.update(frames=trained.data.frames, feed="features")
    return config


def _probe(evaluate: Evaluator, names: Sequence[str]) -> tuple[Results, list[str]]:
    """These tasks' results, with the earlier ones of any others, and the names that failed."""
    folder, step, digest = evaluate.workdir, evaluate.run.step, evaluate.run.digest
    skipped, failed = {}, []
    for name in names:
        try:
            saved.save(folder, step, evaluate(registry.build(name, evaluate.config)), digest)
        except UserError as error:
            skipped[name] = str(error)
            if not isinstance(error, AbsentError):
                failed.append(name)
    if len(skipped) == len(names):
        name = (failed or names)[0]
        raise UserError(f"No task could run. {name}: {skipped[name]}")
    tasks = [x for name in registry.TASKS if (x := saved.restore(folder, step, name, digest))]
    for name in skipped.keys() & {task.name for task in tasks}:
        skipped[name] += " Its scores are from an earlier probe of these weights."
    return Results(tasks, skipped), failed


def _pictures(model: Encoder, results: Results) -> dict[str, bytes]:
    """JPEGs by caption, of the first sample clip, with the next one to swap with."""
    clips = [sample.frames for task in results.tasks for sample in task.samples]
    pages = views.figures(model, clips[0], clips[1][0] if clips[1:] else None) if clips else {}
    return {views.CAPTIONS[name]: maps.encoded(page, "JPEG") for name, page in pages.items()}


def _write(path: Path, rows: Sequence[Score] | Sequence[Summary]) -> None:
    write_atomically(path, json.dumps([row._asdict() for row in rows], indent=1).encode())
