import numpy as np
from scipy.spatial.transform import Rotation

from sdm_jax.scenes.world.truth import Geometry, camera_motion, object_motion


def clip(later=None, zoom=1.0, mover=((0, 0, 2), (0, 0, 2)), area=0.1):
    """The first camera has the world's axes, a focal length of 0.8 widths, and a scene 4 away."""
    poses = np.array([np.eye(4), np.eye(4) if later is None else later])
    focal = np.array([[0.8, 1.2], [0.8 * zoom, 1.2 * zoom]])
    return Geometry(
        poses, focal, np.full(2, 4.0), np.array(mover, float)[:, None], np.full((2, 1), area)
    )


def test_the_cameras_columns_mean_what_their_names_say():
    later = np.eye(4)
    later[:3, 3] = 0.4, -0.2, 0
    later[:3, :3] = Rotation.from_rotvec([0, 5, 0], degrees=True).as_matrix()
    assert later[0, 2] > 0  # It now faces to the right.
    np.testing.assert_allclose(camera_motion(clip(later)), [[0.1, -0.05, 0, 5, 0, 0]], atol=1e-9)
    np.testing.assert_allclose(camera_motion(clip(zoom=1.1)), [[0, 0, np.log(1.1), 0, 0, 0]])


def test_an_objects_step_leaves_out_the_cameras():
    later = np.eye(4)
    later[0, 3] = 0.5
    assert not object_motion(clip(later)).any()
    found = object_motion(clip(later, mover=((0, 0, 2), (0.2, -0.1, 2))))
    np.testing.assert_allclose(found, [[0.08, -0.04, 0]])
    assert np.isnan(object_motion(clip(area=0.001))).all()
    assert not object_motion(clip(mover=np.full((2, 3), np.nan), area=0)).any()
