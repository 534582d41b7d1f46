import numpy as np
import pytest

from sdm_jax.config import load_config
from sdm_jax.data.sources import kubric
from sdm_jax.errors import AbsentError
from sdm_jax.evaluation.probemotion.tasks import build
from sdm_jax.scenes import targets
from sdm_jax.scenes.kubric.scenes import draw_scene
from sdm_jax.scenes.synthetic.recipe import SPLITS
from tests.scenes.kubric import fakes

COUNTS = {"probe.kubric.clips": 16, "probe.kubric.test_clips": 12}


@pytest.fixture(scope="module")
def overrides(tmp_path_factory):
    overrides = fakes.overrides(tmp_path_factory.mktemp("kubric"), frames=5) | COUNTS
    with pytest.MonkeyPatch.context() as patch:
        fakes.replace_blender(patch)
        kubric.scenes_of(load_config("smoke", overrides), SPLITS).render()
    return overrides


def examples_with_scenes(task):
    (problem,) = task.problems
    for example in (*problem.train, *problem.test):
        split, index = example.video.split("/")
        yield example, draw_scene(split, int(index), 5, (), ())


def test_the_camera_target_is_the_last_pairs_motion(overrides):
    task = build("kubric_camera", load_config("smoke", overrides))
    assert (task.token, task.frames, task.components) == ("primary", 4, targets.CAMERA)
    for example, scene in examples_with_scenes(task):
        assert example.last == 4
        motion = targets.camera_motion(scene.camera_to_world[3], scene.camera_to_world[4])
        np.testing.assert_allclose(example.target, motion, atol=1e-9)


@pytest.mark.parametrize("axes", ["camera", "world"])
def test_the_object_target_is_its_displacement(overrides, axes):
    config = load_config("smoke", overrides | {"probe.object_axes": axes})
    task = build("kubric_object", config)
    assert task.token == "residual"
    for example, scene in examples_with_scenes(task):
        to_world = scene.camera_to_world[4, :3, :3] if axes == "camera" else np.eye(3)
        moved = scene.body.positions[4] - scene.body.positions[3]
        np.testing.assert_allclose(to_world @ example.target, moved, atol=1e-9)


def test_the_sides_are_balanced_and_apart_from_training(overrides):
    config = load_config("smoke", overrides)
    task = build("kubric_camera", config)
    (problem,), (source,) = task.problems, task.sources
    assert [example.video[:6] for example in problem.train] == 8 * ["probe/"]
    assert {example.video[:5] for example in problem.test} == {"test/"}
    stored = {(source.name, video.name): video for video in source.videos()}
    assert all(stored[example[:2]].held_out for example in (*problem.train, *problem.test))
    training = kubric.from_config(config)
    assert training.name != source.name
    assert not {x.fingerprint for x in training.videos()} & {x.fingerprint for x in stored.values()}
    assert "simple shapes" in task.notes[0]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (
            {"probe.kubric.test_clips": 13},
            "lacks 1 of .*`make kubric`.*`sdm render`.*metadata.json",
        ),
        ({"probe.kubric.clips": 0}, "needs training and test scenes"),
        ({"data.kubric.frames": 3}, "of 4 frames or more"),
    ],
)
def test_absent_scenes_are_never_rendered(overrides, monkeypatch, change, said):
    starts = fakes.replace_blender(monkeypatch)
    with pytest.raises(AbsentError, match=said):
        build("kubric_object", load_config("smoke", overrides | change))
    assert not starts
