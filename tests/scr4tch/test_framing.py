import numpy as np
import pytest

from sdm_jax.scr4tch.framing import Framing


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
