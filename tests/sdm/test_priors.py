import functools

import jax
import numpy as np
import pytest
from scipy import ndimage

from sdm_jax.main import main
from sdm_jax.sdm import priors
from sdm_jax.sdm.model import SDM, init_params
from tests.helpers import figures, flags
from tests.models import random_tree

MODEL, SIDE = SDM(26, width=64, heads=4, extractor_depth=2, dtype="float32", grid=(8, 8)), 8


def filmed(shifts):
    """Two frames [B, 2, N, C] of smooth random fields that move, and two channels of position."""
    rng = np.random.default_rng(0)
    fields = ndimage.gaussian_filter(rng.normal(size=(len(shifts), 16, 16, 24)), (0, 1.2, 1.2, 0))
    moved = [
        ndimage.shift(x, (down, right, 0)) for x, (right, down) in zip(fields, shifts, strict=True)
    ]
    frames = np.stack([fields, moved], axis=1)[:, :, 4:12, 4:12].reshape(len(shifts), 2, 64, 24)
    places = np.broadcast_to(np.indices((SIDE, SIDE)).reshape(2, -1).T / 10, (*frames.shape[:3], 2))
    return np.float32(np.concatenate([frames / frames.std(), places], axis=-1))


@functools.cache
def first_weights():
    shapes = jax.eval_shape(functools.partial(init_params, MODEL), jax.random.key(0))
    random = jax.tree.map_with_path(
        lambda at, x: dict(kernel=x, bias=0 * x, scale=0 * x + 1).get(at[-1].key, x / 15),
        random_tree(shapes, np.random.default_rng(0)),
    )
    axes = priors.principal_axes(filmed(np.zeros((32, 2)))[:, 0], MODEL.width, SIDE)
    return priors.Priors(MODEL, 2e-3)(random, axes)


def test_the_axes_are_the_principal_components_and_the_position():
    features = filmed(np.zeros((32, 2)))[:, 0] * np.linspace(3, 1, 26, dtype="f") + 5
    mean, encoder, decoder = priors.principal_axes(features, 16, SIDE).values()
    x = (features - mean).reshape(-1, 26)
    top = np.linalg.svd(x, full_matrices=False)[2][:8]
    np.testing.assert_allclose(x @ encoder @ decoder, x @ top.T @ top, atol=1e-2)
    right, down = (x @ encoder)[:64, -2:].T.reshape(2, SIDE, SIDE)
    ramp = np.broadcast_to((np.arange(SIDE) - 3.5) / np.arange(SIDE).std(), (SIDE, SIDE))
    np.testing.assert_allclose([right, down], [ramp, ramp.T], atol=0.15)


def test_untrained_the_primary_token_holds_the_flow_and_its_predictor_follows_it():
    shifts = np.random.default_rng(1).uniform(-0.5, 0.5, (64, 2))
    features = filmed(shifts)

    @jax.jit
    def run(params):
        sdm = MODEL.bind({"params": params})
        tokens, once, _ = sdm(features)
        others = jax.tree.map(lambda x: x[::-1], tokens)
        swapped = sdm.predict(sdm.maps(features)[:, :1], others).once
        return tokens.primary[:, 0], sdm.features(once), sdm.features(swapped)

    token, own, swapped = run(first_weights())
    flows = token[:, :6].reshape(-1, 3, 2).sum(axis=1)  # of each block, and of the gathered field
    for axis in range(2):
        assert np.corrcoef(flows[:, axis], -shifts[:, axis])[0, 1] > 0.6
    errors = [np.square(x - features[:, 1:]).mean() for x in (own, swapped)]
    assert errors[0] < 0.95 * errors[1]


def test_a_small_head_changes_nothing_else():
    tiny = MODEL.clone(width=8, heads=1, extractor_depth=1, predictor_depth=1)
    plain, small = (init_params(tiny, jax.random.key(0), gain) for gain in (1.0, 0.01))
    changed = jax.tree.map(lambda a, b: not np.array_equal(a, b), plain, small)
    assert changed["head"]["kernel"] and sum(jax.tree.leaves(changed)) == 1
    np.testing.assert_allclose(small["head"]["kernel"], plain["head"]["kernel"] / 10, rtol=1e-6)


@pytest.mark.parametrize(
    ("width", "heads", "suit"), [(768, 12, True), (64, 2, False), (32, 4, False)]
)
def test_the_priors_need_fours_of_wide_heads(width, heads, suit):
    assert priors.suit(SDM(8, width, heads)) == suit


def test_a_model_that_the_priors_do_not_suit_starts_from_random_weights(
    smoke_run, tmp_path, capsys
):
    options = flags({"initialisation.priors": True})
    assert main([*smoke_run.arguments, *options, f"--workdir={tmp_path / 'other'}"]) == 0
    assert "The first weights are random" in capsys.readouterr().err
    assert figures(tmp_path / "other") == figures(smoke_run.work)
