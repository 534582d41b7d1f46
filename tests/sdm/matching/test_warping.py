import einops
import numpy as np

from sdm_jax.sdm.matching.fields import warp


def test_features_move_by_patches_and_brightness_by_samples():
    rng = np.random.default_rng(0)
    grid, image = rng.normal(size=(6, 6, 5)), rng.normal(size=(24, 24))

    def joined(grid, image):
        return np.dstack([grid, einops.rearrange(image, "(h y) (w x) -> h w (y x)", y=4, x=4)])

    features = joined(grid, image).reshape(36, -1)
    moved = warp(features, np.tile([1 / 24, -1 / 6], (36, 1)), cells=4).reshape(6, 6, -1)
    up = np.roll(grid, -1, axis=0)
    expected = joined(0.75 * up + 0.25 * np.roll(up, 1, axis=1), np.roll(image, (-4, 1), (0, 1)))
    np.testing.assert_allclose(moved[:-1, 1:], expected[:-1, 1:], atol=1e-4)
    np.testing.assert_allclose(warp(features, np.zeros((36, 2)), cells=4), features, atol=1e-4)
