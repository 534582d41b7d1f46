import shutil

import numpy as np
import pytest

from sdm_jax.config import load_config
from sdm_jax.data.sources import kubric, registry
from sdm_jax.errors import UserError
from sdm_jax.labels import Label
from sdm_jax.main import main
from sdm_jax.scenes.kubric import output
from sdm_jax.scenes.targets import camera_motion
from tests.helpers import flags
from tests.scenes.kubric import fakes
from tests.scenes.kubric.fakes import track, write_scene


def source(root, **options):
    return kubric.from_config(load_config("smoke", fakes.overrides(root, **options)))


def facts(videos):
    return [(video.label, video.held_out) for video in videos]


@pytest.fixture
def starts(tmp_path, monkeypatch):
    """Renders every split under `tmp_path`."""
    starts = fakes.replace_blender(monkeypatch)
    assert main(["render", "--config=smoke", *flags(fakes.overrides(tmp_path))]) == 0
    starts.clear()
    return starts


def test_no_scene_of_a_probe_reaches_training_by_either_reader(tmp_path, starts):
    ours, imported = source(tmp_path).videos(), source(tmp_path, folder=str(tmp_path)).videos()
    assert [video.name.split("/")[0] for video in ours] == 8 * ["train"] + 4 * ["validation"]
    assert [video.held_out for video in ours] == 8 * [False] + 4 * [True]
    assert facts(imported) == facts(ours)
    shutil.copytree(next(tmp_path.rglob("test")), tmp_path / "renamed")
    with pytest.raises(UserError, match=r"has only test scenes \(2\)"):
        source(tmp_path, folder=str(tmp_path / "renamed")).videos()


@pytest.mark.parametrize("command", ["train", "extract"])
def test_only_the_render_command_starts_blender(tmp_path, starts, refusal, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    message = refusal(command, "--config=smoke", *flags(fakes.overrides(tmp_path, clips=9)))
    assert "lacks 1 of its 13 Kubric scenes. Run `make kubric` once, and then `sdm r" in message
    shutil.rmtree(next(tmp_path.rglob("probe")))
    source(tmp_path).provide()
    assert not starts
    assert not (tmp_path / "synthetic").exists()


def test_the_stamp_follows_the_settings_and_needs_no_scenes(tmp_path):
    changes = [{}, dict(clips=9), dict(frames=5), dict(samples=8), dict(denoise=True)]
    assert len({source(tmp_path, **change).stamp for change in changes}) == len(changes)
    assert source(tmp_path / "elsewhere", threads=2).stamp == source(tmp_path).stamp


def test_a_folder_from_elsewhere_leaves_out_test_scenes(tmp_path):
    write_scene(tmp_path / "0", track(3, 1), [], objects_split="train")
    write_scene(tmp_path / "1", track(3, 1), [], backgrounds_split="test")
    write_scene(tmp_path / "Test" / "2", track(3, 1), [])
    write_scene(tmp_path / ".unfinished", track(3, 1), [])
    before = source(tmp_path, folder=str(tmp_path))
    assert facts(before.videos()) == [(Label.STATIC_SCENE, None)]
    write_scene(tmp_path / "val" / "3", track(3), [track(3, 1)], seed=1)
    after = source(tmp_path, folder=str(tmp_path))
    assert facts(after.videos()) == [(Label.STATIC_SCENE, False), (Label.STATIC_CAMERA, True)]
    assert after.stamp != before.stamp


def test_a_real_scene_is_read_at_its_own_rate(tmp_path, samples):
    (tmp_path / "metadata.json").symlink_to(samples / "annotations/kubric/metadata.json")
    fakes.write_frames(tmp_path, 24)
    (video,) = source(tmp_path, folder=str(tmp_path)).videos()
    assert video.label == Label.STATIC_CAMERA
    assert [frame[0, 0, 0] for frame in video.frames(2.0, 8)] == [0, 6, 12, 18]


def test_an_empty_folder_and_too_few_frames_are_refused(tmp_path):
    with pytest.raises(UserError, match="holds no scenes.*rgba_00000.png"):
        source(tmp_path, folder=str(tmp_path)).videos()
    with pytest.raises(UserError, match="raise config.data.kubric.frames"):
        short = {"data.mix": "kubric", "data.kubric.frames": 2}
        registry.training_sources(load_config("smoke", short))


def test_scenes_can_be_deleted_once_extracted(tmp_path, starts):
    extract = ["extract", "--config=smoke", *flags(fakes.overrides(tmp_path))]
    assert main(extract) == 0
    shutil.rmtree(next(tmp_path.rglob("train")))
    assert main(extract) == 0


def test_test_scenes_are_not_taken_for_the_users_own_videos(tmp_path, starts):
    options = {"data.mix": "videos", "data.videos": str(tmp_path), "data.source_fps": 2.0}
    (own,) = registry.training_sources(load_config("smoke", fakes.overrides(tmp_path) | options))
    assert {video.name.split("/")[2] for video in own.videos()} == {"train", "validation", "probe"}


def test_one_bad_scene_does_not_stop_the_others(tmp_path):
    for name in "ab":
        write_scene(tmp_path / name, track(3, 1), [])
    (tmp_path / "a" / "metadata.json").write_text("{")
    bad, good = source(tmp_path, folder=str(tmp_path)).videos()
    assert len(list(good.frames(2.0, 8))) > 0
    with pytest.raises(UserError, match="a/metadata.json"):
        bad.frames(2.0, 8)


def test_a_scenes_true_motion_is_known_until_it_is_deleted(tmp_path, starts):
    ours = source(tmp_path)
    name = next(x.name for x in ours.videos() if x.label == Label.UNLABELLED)
    folder = ours.scenes.path("train", int(name[-7:]))
    poses = output.read_metadata(folder).motion
    found = ours.true_motion(name)
    assert found.shape == (ours.scenes.frames - 1, 9)
    np.testing.assert_allclose(found[-1, :6], camera_motion(*poses.camera_to_world[-2:]))
    speeds = np.linalg.norm(np.diff(poses.object_positions[0], axis=0), axis=1)
    np.testing.assert_allclose(np.linalg.norm(found[:, 6:], axis=1), speeds)
    shutil.rmtree(folder)
    assert ours.true_motion(name) is None
