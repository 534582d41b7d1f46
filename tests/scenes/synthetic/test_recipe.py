import itertools
import subprocess
import sys

import numpy as np
import pytest

from sdm_jax.labels import Label
from sdm_jax.scenes.synthetic import recipe
from sdm_jax.scenes.synthetic.recipe import Body, Shape, draw_scene


def paths(scenes):
    """Positions [N, T, 3] of the cameras and of the objects."""
    cameras = np.stack([scene.camera_to_world[:, :3, 3] for scene in scenes])
    return cameras, np.stack([scene.body.positions for scene in scenes])


@pytest.mark.parametrize("split", recipe.SPLITS)
def test_what_moves_is_what_the_label_says(split):
    kinds = [Label.STATIC_SCENE, Label.STATIC_SCENE, Label.STATIC_CAMERA, Label.UNLABELLED]
    for index in range(8):
        scene = draw_scene(split, index, 3, 2.0)
        label = kinds[index % 4] if split in ("train", "validation") else Label.UNLABELLED
        assert scene.label == label
        assert (np.ptp(scene.camera_to_world, axis=0).max() == 0) == (label == Label.STATIC_CAMERA)
        assert (scene.body is None) == (label == Label.STATIC_SCENE)


@pytest.mark.parametrize(("frames", "fps"), [(3, 2.0), (10, 2.0), (10, 8.0)])
def test_velocities_are_constant_and_fill_their_range_per_second(frames, fps):
    scenes = [draw_scene("test", i, frames, fps) for i in range(200)]
    for path, (low, high) in zip(paths(scenes), [(0.3, 2.0), (0.4, 1.8)], strict=True):
        np.testing.assert_allclose(np.diff(path, 2, axis=1), 0, atol=1e-12)
        speeds = fps * np.linalg.norm(path[:, 1] - path[:, 0], axis=-1)
        np.testing.assert_allclose(
            np.quantile(speeds, [0, 0.25, 0.5, 0.75, 1]), np.linspace(low, high, 5), atol=0.15
        )
    assert {scene.body.shape for scene in scenes} == set(Shape)


def test_cameras_are_level_and_face_one_point():
    for index in range(20):
        for pose in draw_scene("test", index, 5, 2.0).camera_to_world:
            np.testing.assert_allclose(pose[:3, :3].T @ pose[:3, :3], np.eye(3), atol=1e-12)
            assert np.linalg.det(pose) == pytest.approx(1)
            x, y, z, _ = np.linalg.inv(pose) @ [0, 0, 1.5, 1]
            assert (x, y, pose[2, 0]) == pytest.approx((0, 0, 0), abs=1e-12)
            assert z > 0 and pose[2, 1] < 0


@pytest.mark.parametrize(("frames", "fps"), [(1, 2.0), (10, 2.0), (20, 0.5)])
def test_the_object_stays_in_view_however_long_the_clip(frames, fps):
    for index in range(12):
        scene = draw_scene("test", index, frames, fps)
        assert 2 * scene.body.half_side >= 1
        assert scene.body.positions[:, 2].min() > 0.5 * scene.body.half_side
        for pose, position in zip(scene.camera_to_world, scene.body.positions, strict=True):
            x, y, z = recipe.intrinsics(100) @ (np.linalg.inv(pose) @ [*position, 1])[:3]
            assert z > 0 and -5 < x / z < 105 and -5 < y / z < 105


@pytest.mark.parametrize(
    ("position", "visible"),
    [
        ((0, 0, 100), True),
        ((45, 0, 100), True),  # The frame's edge is at 50 / 1.09 = 45.9.
        ((46.5, 0, 100), False),
        ((0, -46.5, 100), False),
        ((45.6, 45.6, 100), False),  # Over half inside along each axis, but not by area.
        ((0, 0, -100), False),
        ((0, 0, 0.5), False),
    ],
)
def test_half_of_the_box_must_be_in_every_frame(position, visible):
    body = Body(Shape.CUBE, 1.0, np.eye(3), np.ones(3), np.array([(0, 0, 100), position]))
    assert recipe.is_visible(body, np.tile(np.eye(4), (2, 1, 1))) == visible


@pytest.mark.parametrize(("split", "frames"), [("train", 3), ("probe", 7)])
def test_one_of_the_last_positions_says_little_about_velocity(split, frames):
    _, objects = paths([draw_scene(split, 4 * i + 3, frames, 2.0) for i in range(3000)])
    velocity = objects[:, 1] - objects[:, 0]
    for frame, axis in itertools.product((-3, -2, -1), range(3)):
        assert np.corrcoef(objects[:, frame, axis], velocity[:, axis])[0, 1] ** 2 < 0.2


def test_splits_share_no_scene_and_no_texture():
    scenes = [draw_scene(split, i, 2, 2.0) for split in recipe.SPLITS for i in range(100)]
    assert len({scene.texture_seed for scene in scenes}) == 400
    assert len({scene.camera_to_world.tobytes() for scene in scenes}) == 400


def test_the_recipe_needs_only_numpy():
    code = (
        "import sys, numpy.random; before = set(sys.modules);"
        "import sdm_jax.scenes.synthetic.recipe;"
        "print(*{m.split('.')[0] for m in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert set(run.stdout.split()) - {"numpy"} == {"sdm_jax"}
