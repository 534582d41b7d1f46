import numpy as np
import pytest

from sdm_jax.scr4tch import synthetic


def test_pixels_are_square_and_a_frozen_scene_has_the_filmed_frame_of_its_time():
    index = next(i for i in range(9) if synthetic.render_natural("test", i, 3, 32).mask.any())
    filmed, frozen = (synthetic.render_natural("test", index, 3, 32, time) for time in (None, 2))
    np.testing.assert_array_equal(filmed.intrinsics[:, 0, 0], filmed.intrinsics[:, 1, 1])
    np.testing.assert_array_equal(frozen.camera_to_world, filmed.camera_to_world)
    np.testing.assert_array_equal(frozen.frames[2], filmed.frames[2])
    assert (frozen.mask[0] != filmed.mask[0]).any()


def test_only_the_object_tells_the_order_of_a_simple_scenes_frames():
    scenes = [synthetic.draw_scene("test", i, 4, simple=True) for i in range(200)]
    cameras = np.diff([x.camera_to_world[:, :3, 3] for x in scenes], axis=1)
    objects = np.diff([x.body.positions for x in scenes], axis=1)
    # The steps between independent draws have a correlation of -0.5.
    assert np.corrcoef(cameras[:, 0].flat, cameras[:, 1].flat)[0, 1] == pytest.approx(-0.5, abs=0.1)
    np.testing.assert_allclose(objects[:, 0], objects[:, 2])
    assert np.abs(objects.mean(axis=0)).max() < 0.2 * np.linalg.norm(objects, axis=-1).min()
