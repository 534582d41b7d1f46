"""The paper's config on a machine that has none of its data, at the smoke config's size."""

import json
import shutil

import pytest

from sdm_jax.config import chosen_keys, flatten, load_config
from sdm_jax.data.sources import registry
from sdm_jax.main import main
from sdm_jax.scenes.world import raycast
from tests.helpers import HALF_MODEL, figures, flags, write_videos


def test_it_streams_scenes_resumes_and_is_probed_with_no_features(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(raycast, "GENERATED", 4)
    smoke, data, run = load_config("smoke"), tmp_path / "data", tmp_path / "runs" / "full" / "0"
    left = {"data.mix", "data.feed", "data.stream"}
    sizes = {key: flatten(smoke)[key] for key in chosen_keys(smoke) - left}
    sizes |= HALF_MODEL
    videos = write_videos(tmp_path / "videos", [5, 6, 7, 8])
    sizes |= {"data.root": data, "data.videos": videos, "data.world.validation_clips": 8}
    command = ["--config=sdm", *flags(sizes), f"--workdir={run}"]

    assert main(command) == 0
    first, *others = capsys.readouterr().err.splitlines()
    assert first.startswith("This is not the paper's mix") and "world and videos" in first
    assert any(x.startswith("The feed is frames, because synthetic and world") for x in others)
    record, rows = json.loads((run / "run.json").read_text()), figures(run)
    shares = {name: x["share"] for name, x in record["data"].items()}
    assert shares == dict(synthetic="1/4", world="1/4", videos="1/2") and not record["papers_mix"]
    assert {"held_out_loss/world", "probe_camera_primary", "probe_camera_primary/world"} < rows[
        -1
    ].keys()
    assert [x.name for x in data.glob("*/*") if x.is_dir()] == ["videos"]

    # The run keeps its mix and its feed, although a new one would now choose others.
    shutil.rmtree(run / "checkpoints" / "12")
    for name in ("kubric", *(f"features/{x}" for x in shares)):
        (data / name).mkdir(parents=True)
    assert main(command) == 0 and figures(run) == rows
    assert "not the paper's mix" in capsys.readouterr().err

    shutil.rmtree(data / "features")
    assert main(["probe", *command, "--config.probe.tasks=synthetic_camera"]) == 0
    assert (run / "probes.json").exists() and not (data / "features").exists()
    assert main(["table", str(tmp_path / "runs")]) == 2
    assert "was not trained on the paper's mix" in capsys.readouterr().err


@pytest.mark.parametrize(
    "overrides",
    [
        {"data.ssv2": "somewhere"},
        {"data.kubric.objects": "somewhere"},
        {"data.mix": "kubric:2,ssv2:1,dl3dv:1"},
    ],
    ids=str,
)
def test_any_of_the_papers_data_or_its_mix_by_name_rules_it_out(tmp_path, overrides):
    root = {"data.root": str(tmp_path)}
    assert registry.needs_substitute(load_config("sdm", root))
    assert not registry.needs_substitute(load_config("sdm", root | overrides))


def test_a_machine_with_some_of_the_data_is_refused(tmp_path, refusal):
    (tmp_path / "kubric").mkdir()
    said = refusal("--config=sdm", f"--config.data.root={tmp_path}", f"--workdir={tmp_path}/run")
    assert all(f"\n  {name}: " in said for name in ("kubric", "ssv2", "dl3dv"))
