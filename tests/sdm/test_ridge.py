import numpy as np
import pytest

from sdm_jax.sdm.ridge import affine_map, probe_errors


@pytest.mark.parametrize("width", [16, 400])
def test_a_token_is_scored_on_what_it_holds_in_clips_that_were_not_fitted(width):
    rng = np.random.default_rng(0)
    motion = rng.normal(size=(250, 2, 9)) * np.geomspace(0.01, 10, 9) + 1
    unit = (motion - 1) / np.geomspace(0.01, 10, 9)
    noisy = unit[..., 6:] + 0.5 * rng.normal(size=(250, 2, 3))  # The best error is then 0.2.
    tokens = dict(
        primary=unit[..., :6] @ rng.normal(size=(6, width)),
        residual=noisy @ rng.normal(size=(3, width)),
        noise=rng.normal(size=(250, 2, width)),
    )
    motion[[3, 200]] = np.nan
    errors = probe_errors(tokens, motion, np.arange(250) < 120)
    assert errors.pop("probe_camera_primary") < 1e-3
    assert errors.pop("probe_object_residual") == pytest.approx(0.2, abs=0.05)
    assert list(errors.values()) == pytest.approx([1] * 4, abs=0.2)


def test_too_few_clips_give_nothing():
    tokens, motion = dict(primary=np.ones((9, 2, 4))), np.ones((9, 2, 9))
    assert probe_errors(tokens, motion, np.arange(9) < 3) == {}
    assert probe_errors(tokens, motion, np.arange(9) < 9) == {}
    assert probe_errors(dict(primary=np.nan * tokens["primary"]), motion, np.arange(9) < 6) == {}
    assert probe_errors(tokens, np.nan * motion, np.arange(9) < 6) == {}


def test_an_affine_map_is_recovered_and_noise_is_shrunk_to_the_mean():
    rng = np.random.default_rng(0)
    tokens = rng.normal(3, np.geomspace(0.1, 10, 40), (400, 40))
    targets = np.column_stack([tokens @ np.arange(40) - 7, rng.normal(5, 1, 400)])
    weight, bias = affine_map(tokens[:100], targets[:100], (tokens[100:200], targets[100:200]))
    exact, noise = (tokens[200:] @ weight + bias).T
    np.testing.assert_allclose(exact, targets[200:, 0], atol=0.1)
    with_bias = np.column_stack([tokens, np.ones(400)])
    unshrunk = with_bias[200:] @ np.linalg.lstsq(with_bias[:100], targets[:100, 1])[0]
    assert np.abs(noise - 5).mean() < np.abs(unshrunk - 5).mean() / 2
