import numpy as np

from sdm_jax.scr4tch import world


def test_pixels_are_square_and_a_frozen_scene_has_the_filmed_frame_of_its_time():
    scene = next(x for i in range(9) if (x := world.Filmed("test", i, 3, 32)).render().mask.any())
    filmed, frozen = scene.render(), scene.render(time=2)
    np.testing.assert_array_equal(filmed.intrinsics[:, 0, 0], filmed.intrinsics[:, 1, 1])
    np.testing.assert_array_equal(frozen.camera_to_world, filmed.camera_to_world)
    np.testing.assert_array_equal(frozen.frames[2], filmed.frames[2])
    assert (frozen.mask[0] != filmed.mask[0]).any()
