import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from sdm_jax.layers.grid import UNIT, places, polynomials
from sdm_jax.sdm.matching.epipolar import refined


def token(motion, lens):
    """The field of a camera's move in front of a bumpy scene about 1 away."""
    after = places(256) - 0.5
    depth = 1.5 - 0.8 * np.exp(-12 * np.square(after).sum(axis=1, keepdims=True))
    points = np.insert(after / lens, 2, 1, axis=1) * depth
    earlier = Rotation.from_euler("YXZ", motion[3:], degrees=True).apply(points) + motion[:3]
    field = after - lens * earlier[:, :2] / earlier[:, 2:]
    return np.linalg.lstsq(UNIT * polynomials(256, 36), field)[0].T.ravel()


@pytest.mark.parametrize("lens", [(0.85, 1.5), (1.5, 0.85)])
def test_a_hedged_orbit_gets_its_rotation_back_in_either_shape_of_frame(lens):
    true = np.array([0.1, 0.03, 0.01, -6, 2, 1])
    (found,) = refined(true[None] / 2, token(true, np.array(lens))[None])
    assert np.linalg.norm(found[3:] - true[3:]) < 0.2 * np.linalg.norm(true[3:])
    np.testing.assert_allclose(found[:3], true[:3], atol=0.025)


def test_a_pure_turn_and_no_motion_stay_as_they_are():
    motions = np.array([[0, 0, 0, 5, -2, 1], [0] * 6] * 40, float)
    tokens = np.array([token(x, np.array([0.85, 1.5])) for x in motions[:2]] * 40)
    np.testing.assert_allclose(refined(motions, tokens), motions, atol=0.05)
