import numpy as np
import pytest

from sdm_jax.tagging.tags import Measures, tags_of


def tags(camera, pose=(0,) * 6, objects=(0, 0), moving=0.0, **others):
    pan, tilt, zoom, roll = np.array(camera, float).T
    affine = np.column_stack([-pan, zoom, roll, tilt, -roll, zoom])
    pose, objects = (np.tile(x, (len(pan), 1)) for x in (pose, objects))
    return tags_of(Measures(affine, pose, objects, moving, **others), fps=3)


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


def test_a_slow_zoom_counts_once_it_has_gone_far():
    assert [tags([(0, 0, 0.006, 0)] * n).camera for n in (6, 18)] == ["static", "zoom_in"]


@pytest.mark.parametrize(
    ("motion", "pose", "parallax", "moves"),
    [
        ((0.1, 0, 0, 0), (0.01, 0, 0, 0.1, 0, 0), 0, "pan_right"),
        ((-0.1, 0, 0, 0), (-0.1, 0, 0, -0.01, 0, 0), 0, "truck_left"),
        ((0, 0.1, 0, 0), (0, -0.1, 0, 0, 0, 0), 0, "pedestal_up"),
        ((-0.02, 0, 0, 0), (0.1, 0, 0, -0.12, 0, 0), 0, "arc_right"),
        ((0, 0, -0.1, 0), (0, 0, -0.1, 0, 0, 0), 0.001, "zoom_out"),
        ((0, 0, -0.1, 0), (0, 0, -0.1, 0, 0, 0), 0.02, "dolly_out"),
        ((0.1, 0.09, 0.16, 0.14), (0, 0, 0, 0.1, 0.1, 0), 0, "pan_right+tilt_up+zoom_in"),
    ],
)
def test_moves_say_what_the_camera_did(motion, pose, parallax, moves):
    assert tags([motion] * 6, pose, parallax=parallax).moves == moves


def test_the_shear_and_stretch_of_parallax_are_no_roll_and_no_zoom():
    affine = np.tile([-0.05, 0, -0.2, 0.05, 0.01, 0.2], (6, 1))
    found = tags_of(Measures(affine, 0 * affine, 0 * affine[:, :2], 0), fps=3)
    assert (found.camera, found.roll, found.zoom) == ("pan_right+tilt_up", 0, 0)


def test_steadiness_tracking_and_confidence():
    fixed, panning = [(0, 0, 0, 0)] * 6, [(0.2, 0, 0, 0)] * 6
    judder, shaken = (
        [(0.2 + s * x, s * y, 0, 0) for s in (1, -1) * 3] for x, y in [(0.1, 0), (0, 0.02)]
    )
    found = [tags(x).steadiness for x in (fixed, panning, judder, shaken)]
    assert found == ["fixed", "smooth", "smooth", "handheld"]
    found = [
        tags(panning, objects=(x, 0), moving=m).tracking for x, m in [(1, 2), (-1, 2), (1, 0.5)]
    ]
    assert found == [True, False, False]
    assert tags(fixed).confidence > 0.85 and 0.4 < tags([(0.016, 0, 0, 0)] * 6).confidence < 0.55
    assert tags(panning, (0.2, 0.01, 0, 0, 0, 0)).camera_travel == "right"
    assert tags(panning).camera_travel == "" and tags(np.empty((0, 4))).camera == "unknown"
