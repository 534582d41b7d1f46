import numpy as np
import pytest

from sdm_jax.scr4tch.framing import Framing, inside_bars


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ((1080, 1920), (288, 512)),
        ((1920, 1080), (512, 288)),
        ((51, 75), (102, 150)),
        ((8, 16), (64, 128)),
        ((1, 9000), (64, 2304)),
    ],
)
def test_a_whole_frame_keeps_its_shape_within_the_limits(given, expected):
    frame = np.zeros((*given, 3), np.uint8)
    assert Framing(128, True)(frame).shape[:2] == expected
    assert Framing(128, False)(frame).shape[:2] == (128, 128)


def test_bars_are_cut_equally_and_only_if_every_frame_has_them():
    frames = np.full((2, 40, 60, 3), 16, np.uint8)
    frames[0, 8:30], frames[1, 6:20, 10:] = 200, 200
    assert inside_bars(frames) == (slice(6, 34), slice(0, 60))
    frames[:] = 0
    assert frames[0][inside_bars(frames)].shape == (40, 60, 3)
    frames[:, 20, 30] = 255  # a light in the dark
    assert frames[0][inside_bars(frames)].shape == (40, 60, 3)
