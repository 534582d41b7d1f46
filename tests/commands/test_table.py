import json
import shlex
from types import SimpleNamespace

import pytest

from sdm_jax.commands.arguments import split_overrides
from sdm_jax.config import load_config
from sdm_jax.main import main
from sdm_jax.sdm import loading, probe_results
from sdm_jax.sdm.probe_results import Score, TaskResult
from sdm_jax.training import workdir

BALANCED = ["Balancing by class kept 2 and 2 of 3 training and 3 test clips."]


@pytest.fixture
def write_run(tmp_path, monkeypatch):
    """A run here has a record and scores, and its checkpoint is only a number."""
    steps = {}
    monkeypatch.setattr(workdir, "saved_step", steps.__getitem__)
    monkeypatch.setattr(loading, "load_run", lambda run: SimpleNamespace(digest="now"))

    def write(name, error, overrides=None, step=12, probed=12, digest="now", notes=BALANCED):
        run = tmp_path / name
        config = load_config("smoke", {"seed": int(name[-1])} | (overrides or {}))
        workdir.write_record(
            run, "sdm", config, devices=1, data={}, features=dict(backbone="", projection=None)
        )
        steps[run] = step
        for task, metric, x in [("kubric_object", "mse", error), ("ssv2", "accuracy", 100 * error)]:
            scores = [
                Score(task, token, frames, frames == 4, metric, x * frames / 4, 2 * x, 0, 0, 0)
                for token in ("primary", "residual")
                for frames in (2, 4)
            ]
            probe_results.save(
                run,
                probed,
                TaskResult(task, "primary", (), notes, 1, 1, scores, None, None, ()),
                digest,
            )

    return write


def test_seeds_are_averaged_and_shown_beside_the_papers_scores(write_run, tmp_path, capsys):
    write_run("l1/seed0", 0.4, {"loss.distance": "l1"})
    write_run("full/seed0", 0.1)
    write_run("full/seed1", 0.3)
    assert main(["table", str(tmp_path)]) == 0
    validated, best = (
        [" ".join(y.split()) for y in x.splitlines()] for x in capsys.readouterr().out.split("\n\n")
    )
    assert validated[1:] == [
        "Variant Runs Kubric object, p Kubric object, r SSv2",
        "full 2 0.40 ± 0.28 0.40 ± 0.28 40.0 ± 28.3",
        "l1 1 0.80 0.80 80.0",
    ]
    assert best[2:] == [
        "full 2 0.20 ± 0.14 [0.21] 0.20 ± 0.14 [0.19] 20.0 ± 14.1 [23.1]",
        "l1 1 0.40 0.40 [0.30] 40.0",
    ]


def test_runs_that_would_mislead_are_named_and_left_out(write_run, tmp_path, capsys):
    write_run("full/seed0", 0.1)
    write_run("full/seed1", 0.9, step=6, probed=6)
    write_run("full/seed2", 0.9, probed=6)
    write_run("full/seed3", 0.9, {"learning_rate": 1.0})
    write_run("full/seed4", 0.9, digest="before")
    write_run("full/twin0", 0.9)
    write_run("joint/seed0", 0.9)
    assert main(["table", str(tmp_path), "--json"]) == 2
    said, complaints = capsys.readouterr()
    assert list(rows := json.loads(said)) == ["full"]
    assert rows["full"]["SSv2"]["best"] == dict(mean=10, deviation=None)
    for cause in ("step 6 of 12", "no scores", "in learning_rate", "has the seed", "joint=False"):
        assert cause in complaints


def test_an_empty_folder_is_refused(tmp_path, refusal):
    assert "holds no probed run" in refusal("table", tmp_path)
    assert "either a folder" in refusal("table")


def test_every_variant_is_another_valid_config_and_other_features_get_another_store(capsys):
    assert main(["table", "--variants"]) == 0
    lines = map(shlex.split, capsys.readouterr().out.splitlines())
    configs = [load_config("sdm", split_overrides(line)[0]) for line in lines]
    assert len({str(x) for x in configs}) == 13
    assert len({(x.data.store, str(x.features)) for x in configs}) == len(
        {x.data.store for x in configs}
    )


def test_ssv2_scores_from_before_its_balancing_are_left_out(write_run, tmp_path, capsys):
    write_run("full/seed0", 0.1)
    write_run("full/seed1", 0.3, notes=[])
    assert main(["table", str(tmp_path), "--json"]) == 2
    said, errors = capsys.readouterr()
    assert "seed1: its SSv2 was not balanced" in errors
    assert {cell["runs"] for cell in json.loads(said)["full"].values()} == {1}
