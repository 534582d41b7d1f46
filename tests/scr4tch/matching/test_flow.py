import numpy as np
from scipy import ndimage

from sdm_jax.scr4tch.geometry import pixel_centres
from sdm_jax.scr4tch.matching import flow
from tests.scr4tch.films import texture


def test_a_large_roll_is_followed_and_what_leaves_the_view_is_not_trusted():
    first, angle = texture(0, 160, 200), np.radians(35)
    second = ndimage.rotate(first, np.degrees(angle), reshape=False)  # anticlockwise
    places, trust = flow.match(np.array([first, second]), 1)[0, 1]
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    true = (pixel_centres(80, 100) - [50, 40]) @ turn + [50, 40]
    inside = flow.in_view(true)
    assert np.median(flow.length(places - true)[inside]) < 0.1
    assert np.median(trust[inside]) > 0.9 and trust[~inside].mean() < 0.05
