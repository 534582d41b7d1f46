import contextlib
import io
import json
import shutil

import numpy as np
import pytest

import sdm_jax
from sdm_jax.config import load_config
from sdm_jax.data.store import Store
from sdm_jax.evaluation.probemotion.tasks import TASKS, build, rendered
from sdm_jax.main import main
from sdm_jax.sdm import probe_results
from tests.helpers import HALF_MODEL, flags


def scores(workdir, name="probes.json"):
    rows = json.loads((workdir / name).read_text())
    by_key = {(row["task"], row["descriptor"], row["frames"]): row for row in rows}
    assert len(by_key) == len(rows)
    return by_key


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("probe")


@pytest.fixture(scope="module")
def arguments(folder):
    overrides = {"data.root": folder / "data", "steps": 2, "features.projection": 24}
    return [
        "--config=smoke",
        *flags(overrides | {"data.synthetic.validation_clips": 0} | HALF_MODEL),
    ]


@pytest.fixture(scope="module")
def printed(folder, arguments):
    """Two runs, probed together."""
    for seed, name in enumerate("ab"):
        assert main([*arguments, f"--config.seed={seed}", f"--workdir={folder / name}"]) == 0
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["probe", *arguments, "--workdir", str(folder / "a"), str(folder / "b")]) == 0
    return output.getvalue()


def test_every_descriptor_is_scored_and_absent_tasks_are_listed(folder, printed):
    rows = scores(folder / "a")
    for task in ("synthetic_camera", "synthetic_object"):
        headline = {name for (of, name, _), row in rows.items() if of == task and row["headline"]}
        assert len(headline) == 6 + 16 and {"untrained_primary", "mean_diff"} < headline
        assert [rows[task, "residual", n]["headline"] for n in (2, 3, 4)] == [False, True, False]
    assert all(row["best"] <= row["validated"] + 1e-6 for row in rows.values())
    assert all(row["low"] < row["validated"] < row["high"] for row in rows.values())
    for task in TASKS:
        assert (f"Skipped {task}. " in printed) != task.startswith("synthetic")
    assert printed.endswith(f"The report is {folder / 'b' / 'report.html'}\n")
    assert "synthetic_object" in (folder / "b" / "report.html").read_text()


def test_the_fitted_probes_travel_with_the_model(folder, printed):
    model, result = (
        sdm_jax.load(folder / "a"),
        probe_results.restore(folder / "a", 2, "synthetic_object"),
    )
    assert model.probes["camera"].about["task"] == "synthetic_camera"
    for sample in result.samples:
        motion = model.probes["object"](model.encode(sample.frames).residual)[-1]
        # The probe was fitted on quantised features.
        np.testing.assert_allclose(motion, sample.predicted, atol=0.1 * result.predicted.std())
    assert 'id="predictions"' in (folder / "a" / "report.html").read_text()


def test_several_runs_give_a_mean_and_a_deviation(folder, printed):
    key = ("synthetic_camera", "primary", 3)
    a, b = (scores(folder / name)[key]["validated"] for name in "ab")
    row = scores(folder / "a", "probes_summary.json")[key]
    assert a != b and row["validated"] == pytest.approx((a + b) / 2)
    assert row["validated_deviation"] == pytest.approx(abs(a - b) / 2**0.5)
    assert f"{row['validated']:.2f} ± {row['validated_deviation']:.2f}" in printed


def test_runs_that_are_not_seeds_of_one_experiment_get_no_mean(
    folder, arguments, printed, tmp_path
):
    a, b = (shutil.copytree(folder / name, tmp_path / name) for name in "ba")
    record = json.loads((b / "run.json").read_text())
    record["config"]["learning_rate"] = 1.0
    (b / "run.json").write_text(json.dumps(record))
    options = flags({"probe.tasks": "synthetic_object"})
    assert main(["probe", *arguments, *options, "--workdir", str(a), str(b)]) == 0
    assert not (a / "probes_summary.json").exists()


def test_a_run_brings_its_own_features_to_a_new_machine(folder, printed, tmp_path):
    copy = shutil.copytree(folder / "a", tmp_path / "a")
    assert (
        main(["probe", "--config=smoke", f"--workdir={copy}", f"--config.data.root={tmp_path}"])
        == 0
    )
    assert scores(copy) == scores(folder / "a")


def test_descriptors_from_elsewhere_are_matched_by_id(folder, arguments, printed, tmp_path):
    copy = shutil.copytree(folder / "a", tmp_path / "a")
    problem = build("synthetic_object", load_config("smoke")).problems[0]
    truth = {example.video: example.target for example in [*problem.train, *problem.test]}
    clips = json.loads((copy / "probe_clips" / "synthetic_object.json").read_text())[::-1]
    (tmp_path / "others" / "truth").mkdir(parents=True)
    np.savez(
        tmp_path / "others" / "truth" / "synthetic_object.npz",
        ids=[clip["id"] for clip in clips],
        descriptors=[truth[clip["video"]] for clip in clips],
    )
    options = {"probe.descriptors": tmp_path / "others", "probe.tasks": "synthetic_object"}
    assert (
        main(["probe", *arguments, f"--workdir={copy}", *flags(options | {"probe.epochs": 100})])
        == 0
    )
    assert scores(copy)["synthetic_object", "external_truth", 3]["validated"] < 0.01


def test_probe_clips_are_never_trained_on(folder, printed):
    store = Store.open(folder / "data" / "features")
    probes, training = store.table(rendered.SYNTHETIC_SOURCE), store.table("synthetic")
    assert len(probes) == 48 and probes.held_out.all()
    assert not set(probes.fingerprints) & set(training.fingerprints)


def test_probing_one_task_keeps_the_others_and_says_how_it_differed(
    folder, arguments, printed, tmp_path
):
    copy = shutil.copytree(folder / "a", tmp_path / "a")
    options = flags({"probe.tasks": "synthetic_object", "probe.object_axes": "world"})
    assert main(["probe", *arguments, f"--workdir={copy}", *options]) == 0
    before, after = scores(folder / "a"), scores(copy)
    assert {key[0] for key in before if before[key] != after[key]} == {"synthetic_object"}
    pages = [(run / "report.html").read_text() for run in (folder / "a", copy)]
    assert ["in the world" in page for page in pages] == [False, True]
    assert pages[0].count("<img") == pages[1].count("<img") > 10
    assert probe_results.restore(copy, 2, "synthetic_camera") and not probe_results.restore(
        copy, 3, "synthetic_camera"
    )


def test_a_cut_shard_is_mended_by_the_command_that_the_message_gives(
    folder, arguments, printed, refusal, tmp_path
):
    copy = shutil.copytree(folder, tmp_path / "copy")
    next(copy.glob("data/features/synthetic_probes/shards/*.patches")).write_bytes(b"")
    probe = ["probe", *arguments, f"--workdir={copy / 'a'}", f"--config.data.root={copy / 'data'}"]
    assert "`sdm probe --extract`" in refusal(*probe)
    assert main([*probe, "--extract"]) == 0
    assert scores(copy / "a") == scores(folder / "a")


def test_mistakes_are_named_and_earlier_scores_stay(folder, arguments, printed, refusal, tmp_path):
    before, probe = scores(folder / "a"), ["probe", *arguments, "--workdir", folder / "a"]
    assert "has no run.json" in refusal(*probe, tmp_path)
    assert "'davs' is not a task" in refusal(*probe, "--config.probe.tasks=davs")
    assert "No task could run. davis: " in refusal(*probe, "--config.probe.tasks=davis")
    assert "holds no descriptors" in refusal(*probe, f"--config.probe.descriptors={tmp_path}")
    blocked = shutil.copytree(
        folder / "a", tmp_path / "a", ignore=shutil.ignore_patterns("probe_*")
    )
    (blocked / "probe_clips").touch()
    assert "probe_clips: File exists" in refusal("probe", *arguments, "--workdir", blocked)
    other = [f"--config.data.root={tmp_path}", "--config.data.synthetic.clips=8"]
    assert main(["extract", *arguments, *other]) == 0
    assert "has another projection" in refusal(*probe, *other)
    assert scores(folder / "a") == before


def test_probes_of_other_weights_of_the_same_step_are_never_shipped(
    folder, arguments, printed, tmp_path
):
    work = shutil.copytree(folder / "a", tmp_path / "a")
    shutil.move(work / "checkpoints" / "2", tmp_path / "first")
    assert main([*arguments, f"--workdir={work}", "--config.learning_rate=0.1"]) == 0
    assert main(["export", f"--model={work}", f"--out={tmp_path / 'export'}"]) == 0
    model = sdm_jax.load(tmp_path / "export")
    assert model.step == 2 and not model.probes and not model.history["scores"]
    shutil.rmtree(work / "checkpoints" / "2")
    shutil.move(tmp_path / "first", work / "checkpoints" / "2")
    assert sdm_jax.load(work).probes


def test_a_newer_format_of_results_is_refused_and_a_damaged_one_is_named(
    folder, printed, tmp_path, monkeypatch, refusal, capsys
):
    work = shutil.copytree(folder / "a", tmp_path / "a")
    export = ["export", f"--model={work}", f"--out={tmp_path / 'export'}"]
    result = probe_results.restore(work, 2, "synthetic_camera")
    with monkeypatch.context() as patch:
        patch.setattr(probe_results, "FORMAT_VERSION", probe_results.FORMAT_VERSION + 1)
        probe_results.save(work, 2, result)
    assert "synthetic_camera.npz: format 2 is newer" in refusal(*export)
    (work / probe_results.FOLDER / "synthetic_camera.npz").write_bytes(b"cut")
    assert main(export) == 0 and "synthetic_camera.npz: is damaged" in capsys.readouterr().err


def test_edited_settings_get_a_warning_and_lose_the_probes(folder, printed, tmp_path, capsys):
    record = shutil.copytree(folder / "a", tmp_path / "a") / "run.json"
    record.write_text(record.read_text().replace('"heads": 2', '"heads": 1'))
    assert main(["export", f"--model={record.parent}", f"--out={tmp_path / 'export'}"]) == 0
    said = capsys.readouterr().err
    assert "settings were edited after training" in said and "with no probes" in said
