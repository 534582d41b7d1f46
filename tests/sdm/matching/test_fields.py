import einops
import numpy as np

from sdm_jax.layers.grid import UNIT, places
from sdm_jax.sdm.matching import fields
from sdm_jax.sdm.matching.fields import warp


def test_the_signs_of_a_mirror_image_mirror_both_fields():
    token = np.random.default_rng(0).normal(0, 0.3, 72).astype(np.float32)
    both = (fields.polynomial_field, fields.residual_field)
    for field, signs in zip(both, fields.mirror_signs(72), strict=True):
        mirrored = field(token, 256).reshape(16, 16, 2)[:, ::-1] * np.array([-1, 1])
        np.testing.assert_allclose(
            field(token * signs, 256).reshape(16, 16, 2), mirrored, atol=1e-5
        )


def test_a_residual_token_holds_the_step_of_its_region():
    affine = np.array([0.5, 0.4, -0.2, -0.3, 0.1, 0.6], np.float32)
    inside = np.linalg.norm(places(256) - [0.3, 0.65], axis=1) < 0.2
    token = fields.residual_token(affine, np.where(inside, 8.0, -8.0), 72)
    true = fields.polynomial_field(affine, 256)
    np.testing.assert_allclose(UNIT * token[np.array([0, 3])], true[inside].mean(axis=0), atol=1e-3)
    gaps = np.linalg.norm(fields.residual_field(token, 256) - inside[:, None] * true, axis=1)
    assert gaps.mean() < 0.05 * np.linalg.norm(true, axis=1).mean()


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
