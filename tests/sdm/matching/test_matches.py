import functools

import einops
import jax
import numpy as np
import pytest
from scipy import ndimage

from sdm_jax.layers.grid import places
from sdm_jax.sdm.matching.matches import match_pair, sample
from tests.pictures import clouds

SIDE, CELLS = 12, 7
SIZE = SIDE * CELLS
match = jax.jit(functools.partial(match_pair, cells=CELLS))


def features(image):
    """A blurred copy of each patch's surroundings stands in for a backbone."""
    padded = np.pad(ndimage.gaussian_filter(image, 2), 11, "reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, (29, 29))[::CELLS, ::CELLS, ::4, ::4]
    own = einops.rearrange(image, "(h y) (w x) -> (h w) (y x)", y=CELLS, x=CELLS)
    return np.hstack([windows.reshape(SIDE**2, -1), own]).astype(np.float32)


def pair(motion, seed):
    """Two views, and the later one's true displacements, for an affine motion [2, 3] in frames."""
    world, pixels = clouds(3 * SIZE, seed), places(SIZE**2)

    def displacement(place):
        return np.insert(place - 0.5, 2, 1, axis=1) @ np.transpose(motion)

    def view(place):
        return ndimage.map_coordinates(world, (place[:, ::-1].T + 1) * SIZE).reshape(SIZE, SIZE)

    return view(pixels), view(pixels - displacement(pixels)), displacement(places(SIDE**2))


@pytest.mark.parametrize(
    "motion",
    [
        [[0, 0, 0.003], [0, 0, -0.002]],
        [[0, 0, -0.26], [0, 0, 0.1]],
        [[0, -0.15, 0.02], [0.15, 0, 0]],
        [[0.12, 0, 0], [0, 0.12, 0.03]],
    ],
    ids=["barely", "far", "roll", "zoom"],
)
def test_matches_are_within_a_fraction_of_a_sample_whatever_the_exposure(motion):
    source, target, true = pair(motion, seed=1)
    found = match(features(source), features(0.7 * target + 0.3))
    seen = (np.abs(places(SIDE**2) - true - 0.5) < 0.45).all(axis=1)
    errors = np.linalg.norm(found.displacement - true, axis=1)[seen] * SIZE
    assert np.median(errors) < 0.15 and (errors < 0.5).mean() > 0.9


def test_unrelated_frames_match_badly_and_blank_ones_not_at_all():
    a, b = (features(clouds(SIZE, seed)) for seed in (1, 2))
    assert np.median(match(a, b).error) > 0.2 > 1e-6 > match(a, a).error.max()
    blank = match(0 * a, 0 * a)
    assert not blank.displacement.any() and not blank.structure.any()


def test_sampling_is_scipys():
    rng = np.random.default_rng(0)
    image, (x, y) = rng.normal(size=(9, 9)), rng.uniform(-0.3, 1.3, (2, 200))
    expected = ndimage.map_coordinates(image, [9 * y - 0.5, 9 * x - 0.5], order=1, mode="nearest")
    np.testing.assert_allclose(sample(image, x, y), expected, atol=1e-5)
