import numpy as np
import pytest

from sdm_jax.sdm.matching.grid import UNIT, places, polynomials
from sdm_jax.sdm.tagging.reading import read_tags

X, Y = (places(256) - 0.5).T
ONE = np.ones(256)


@pytest.mark.parametrize(
    ("camera", "picture", "pose"),
    [  # How the picture moves, right and down, and the camera's own move that causes it.
        ("pan_right", (-ONE, 0 * ONE), (0, 0, 0, 57.3 / 0.85, 0, 0)),
        ("pan_left", (ONE, 0 * ONE), (-1 / 0.85, 0, 0, 0, 0, 0)),
        ("tilt_up", (0 * ONE, ONE), (0, 0, 0, 0, 57.3 / 0.85, 0)),
        ("tilt_down", (0 * ONE, -ONE), (0, 1 / 0.85, 0, 0, 0, 0)),
        ("zoom_in", (X, Y), (0, 0, 1, 0, 0, 0)),
        ("roll_right", (Y, -X), (0, 0, 0, 0, 0, 57.3)),
    ],
)
def test_a_field_and_a_pose_give_the_same_move_and_speed(camera, picture, pose):
    token = np.linalg.lstsq(UNIT * polynomials(256, 6), 0.05 * np.array(picture).T)[0].T.ravel()
    probes = dict(camera=lambda _: 0.05 * np.array([pose]), object=lambda _: np.zeros((1, 3)))
    for matching in (True, False):
        tags = read_tags(token[None], token[None], probes, 2, matching)
        assert tags.camera == camera
        assert np.abs([tags.pan, tags.tilt, tags.zoom, tags.roll]).sum() == pytest.approx(0.1, 1e-2)
