import sys

import pytest

from sdm_jax.main import main
from sdm_jax.scenes.kubric import scenes
from tests.helpers import flags, snapshot
from tests.scenes.kubric import fakes

SCENES = 8 + 4 + 3 + 2


def command(root, *options, **kubric):
    return ["render", "--config=smoke", *flags(fakes.overrides(root, **kubric)), *options]


def content(root):
    return {path.relative_to(root): digest for path, digest in snapshot(root).items()}


def test_workers_together_render_what_one_does_with_one_start_each(tmp_path, monkeypatch):
    starts = fakes.replace_blender(monkeypatch)
    assert main(command(tmp_path / "one")) == 0
    for worker in (1, 0, 1):
        assert main(command(tmp_path / "two", "--workers=2", f"--worker={worker}")) == 0
    assert list(map(len, starts)) == [SCENES, 8, 9]
    assert content(tmp_path / "two") == content(tmp_path / "one")


def test_a_stopped_job_leaves_whole_scenes_and_goes_on(tmp_path, monkeypatch):
    fakes.replace_blender(monkeypatch, fail_at=5)
    assert main(command(tmp_path / "stopped")) == 130
    assert len(list(tmp_path.rglob("metadata.json"))) == 5
    starts = fakes.replace_blender(monkeypatch)
    monkeypatch.setattr(scenes, "SCENES_PER_START", 10)
    assert main(command(tmp_path / "stopped")) == 0
    assert list(map(len, starts)) == [10, 2]
    assert main(command(tmp_path / "unbroken")) == 0
    assert content(tmp_path / "stopped") == content(tmp_path / "unbroken")


def test_the_papers_config_renders_without_its_downloads_and_names_stand_ins(
    tmp_path, monkeypatch, capsys
):
    starts, overrides = fakes.replace_blender(monkeypatch), fakes.overrides(tmp_path, frames=5)
    del overrides["data.mix"]
    assert main(["render", "--config=sdm", *flags(overrides)]) == 0
    assert len(starts[0]) == SCENES
    assert "Kubric's objects are simple shapes" in capsys.readouterr().err


def test_test_scenes_share_no_asset_with_the_others(tmp_path, monkeypatch):
    for i in range(3):
        fakes.write_box(tmp_path / "assets" / f"{i}.obj", (3, 3, 2 + i))
        fakes.write_panorama(tmp_path / "assets" / f"{i}.hdr", seed=i)
    starts = fakes.replace_blender(monkeypatch)
    assert (
        main(command(tmp_path, objects=tmp_path / "assets", backgrounds=tmp_path / "assets")) == 0
    )
    used = {False: set(), True: set()}
    for scene in starts[0]:
        used[scene.split == "test"] |= {scene.background, scene.body and scene.body.mesh} - {None}
    assert (len(used[False]), len(used[True]), len(used[False] | used[True])) == (4, 2, 6)


def test_scenes_of_other_settings_are_never_mixed(tmp_path, monkeypatch, refusal):
    fakes.replace_blender(monkeypatch)
    assert main(command(tmp_path)) == 0
    assert "was rendered with samples 4, not 8" in refusal(*command(tmp_path, samples=8))
    next(tmp_path.rglob("manifest.json")).unlink()
    assert "has scenes but no manifest" in refusal(*command(tmp_path))


def test_a_missing_environment_names_its_target(tmp_path, refusal):
    assert "Run `make kubric`" in refusal(*command(tmp_path, python=tmp_path / "python"))
    assert not any(tmp_path.iterdir())


def test_a_crash_gives_blenders_last_words(tmp_path, monkeypatch, refusal):
    (tmp_path / "worker.py").write_text("raise SystemExit('libX11 is absent')")
    monkeypatch.setattr(scenes, "WORKER", tmp_path / "worker.py")
    message = refusal(*command(tmp_path / "data", python=sys.executable))
    assert "status 1 after 'libX11 is absent'" in message
    assert not snapshot(tmp_path / "data")


@pytest.mark.parametrize("worker", [-1, 2])
def test_a_worker_out_of_range_is_refused(tmp_path, refusal, worker):
    assert "no worker" in refusal(*command(tmp_path, "--workers=2", f"--worker={worker}"))
