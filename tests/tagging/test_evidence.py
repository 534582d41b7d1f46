import numpy as np
import pytest

from sdm_jax.layers.grid import UNIT, places, polynomials
from sdm_jax.sdm.matching.matches import Matches
from sdm_jax.tagging.evidence import Evidence, read_tags

X, Y = (places(256) - 0.5).T
ONE = np.ones(256)


def read(field, pose=(0,) * 6, aspect=1.0):
    """Tags one transition at 2 fps, from perfect matches or else from a pose alone."""
    token, matches = np.zeros(12), None
    if field is not None:
        token = np.linalg.lstsq(UNIT * polynomials(256, 6), field)[0].T.ravel()
        matches = Matches(field, 0 * ONE, np.outer(ONE, [1, 0, 1]), ONE)
    arrays = dict(primary=token, steps=1, camera=pose, object=np.zeros(3))
    evidence = Evidence.of(token, matches, aspect)
    return read_tags({name: np.array([x]) for name, x in arrays.items()}, [evidence], 2)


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
    for found in (read(0.05 * np.array(picture).T), read(None, 0.05 * np.array(pose))):
        assert found.camera == camera
        assert np.abs([found.pan, found.tilt, found.zoom, found.roll]).sum() == pytest.approx(
            0.1, 0.03
        )


@pytest.mark.parametrize("aspect", [16 / 9, 9 / 16])
def test_tags_do_not_depend_on_the_shape_of_the_frame(aspect):
    sides = np.array([aspect, 1])
    assert (
        read(np.tile([-0.04, 0.02], (256, 1)) / sides, aspect=aspect).camera == "pan_right+tilt_up"
    )
    rolled = read(0.05 * np.array([Y, -X * aspect]).T / sides, aspect=aspect)
    assert rolled.roll == pytest.approx(0.1, 0.01)
