import numpy as np
import pytest

from sdm_jax.sdm.tagging.tags import tags_of


def tags(camera, objects=0.0, travel=(0, 0, 0)):
    camera = np.array(camera, float)
    return tags_of(camera, np.tile(travel, (len(camera), 1)), np.full(len(camera), objects), fps=3)


@pytest.mark.parametrize(
    ("motion", "camera"),
    [
        ((0.005, 0, 0, 0), "static"),
        ((-0.03, 0, 0, 0), "pan_left"),
        ((0.3, 0.04, 0, 0), "pan_right"),
        ((0.1, -0.2, 0, 0), "tilt_down+pan_right"),
        ((0, 0.1, -0.3, 0), "zoom_out+tilt_up"),
        ((0, 0, 0, -0.1), "roll_left"),
    ],
)
def test_moves_are_named_with_the_strongest_first(motion, camera):
    found = tags([motion] * 7)
    assert found.camera == camera and found.shake == 0
    assert (found.pan, found.tilt, found.zoom, found.roll) == motion


def test_there_and_back_is_not_static_but_shake_is():
    back = tags([(-0.2, 0, 0, 0)] * 6 + [(0, 0, 0, 0)] * 6 + [(0.15, 0, 0, 0)] * 6)
    assert back.camera == "pan_left+pan_right"
    assert back.camera_sequence == "pan_left>static>pan_right"
    shaken = tags([(0.1, 0, 0, 0), (-0.1, 0, 0, 0), (0, 0, 0, 0)] * 4)
    assert shaken.camera == "static" and shaken.shake == pytest.approx(0.2 / 3, abs=1e-4)


def test_objects_must_outrun_parallax_and_a_near_miss_has_low_confidence():
    fixed, panning = [(0, 0, 0, 0)] * 5, [(0.2, 0, 0, 0)] * 5
    assert [tags(x, 0.02).objects for x in (fixed, panning)] == ["moving", "still"]
    assert tags(fixed).confidence == 1 and tags([(0.016, 0, 0, 0)] * 5).confidence < 0.1
    assert tags(panning, travel=(0.2, 0.01, 0)).camera_travel == "right"
    assert tags(panning).camera_travel == "" and tags(np.empty((0, 4))).camera == "unknown"
