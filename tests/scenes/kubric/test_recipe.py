import dataclasses

import numpy as np
import pytest

from sdm_jax.errors import UserError
from sdm_jax.scenes.kubric import scenes
from sdm_jax.scenes.synthetic.recipe import LOOK_AT, look_at
from tests.scenes.kubric.fakes import write_box

CAMERAS = look_at(np.array([[0.0, -10.0, 1.5]] * 2))  # At the origin, a frame is 9.2 units wide.


def draw(split, index, objects=()):
    return scenes.draw_scene(split, index, 10, objects, ())


def kind(scene):
    return bool(np.ptp(scene.camera_to_world, axis=0).any()), scene.body is not None


def test_the_kinds_have_the_papers_shares_and_in_probes_both_move():
    moving_camera, moving_object, both = (True, False), (False, True), (True, True)
    kinds = [kind(draw("train", i)) for i in range(8)]
    assert kinds == 2 * [moving_camera, moving_camera, moving_object, both]
    assert {kind(draw(split, i)) for split in ("probe", "test") for i in range(4)} == {both}


def test_paths_are_straight_and_even_and_every_scene_passes_the_checks():
    for scene in (draw("probe", i) for i in range(40)):
        places, forward = scene.camera_to_world[:, :3, 3], scene.camera_to_world[:, :3, 2]
        for path in (places, scene.body.positions):
            np.testing.assert_allclose(np.diff(path, n=2, axis=0), 0, atol=1e-12)
        np.testing.assert_allclose(np.cross(forward, LOOK_AT - places), 0, atol=1e-12)
        assert scenes.is_valid_body(scene.body, scene.camera_to_world)


def test_a_scene_repeats_and_no_two_share_a_seed():
    np.testing.assert_equal(*(dataclasses.asdict(draw("test", 5)) for _ in range(2)))
    assert len({draw(split, i).seed for split in ("train", "probe", "test") for i in (0, 1)}) == 6


@pytest.mark.parametrize(
    ("sides", "last", "passes"),
    [
        ((1, 1, 1), (4.3, 0, 1.5), True),
        ((1, 1, 1), (4.9, 0, 1.5), False),  # less than half in view
        ((1, 1, 1), (0, -20, 1.5), False),  # behind the camera
        ((1, 0.9, 3), (0, 0, 1.6), False),  # thin
        ((3, 1, 1), (0, 0, 0.6), True),
        ((1, 1, 3), (0, 0, 1.4), False),  # in the ground
    ],
)
def test_the_checks_hold_in_every_frame(sides, last, passes):
    body = scenes.Body("cube", np.array(sides), np.eye(3), np.array([(0, 0, 2), last]))
    assert scenes.is_valid_body(body, CAMERAS) == passes


def test_a_thin_object_is_drawn_again_and_a_thick_one_keeps_its_proportions(tmp_path):
    thin, thick = write_box(tmp_path / "a.obj", (9, 9, 1)), write_box(tmp_path / "b.obj", (4, 3, 2))
    for body in (draw("test", i, [thin, thick]).body for i in range(8)):
        assert body.mesh == thick
        np.testing.assert_allclose(body.sides / body.sides[0], [1, 0.75, 0.5])
    with pytest.raises(UserError, match="none of the test split's 1 objects passed"):
        draw("test", 0, [thin])
