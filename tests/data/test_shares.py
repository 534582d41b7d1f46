from fractions import Fraction

import numpy as np
import pytest

from sdm_jax.config import load_config
from sdm_jax.data import mix
from sdm_jax.data.shares import NAMES, planned_labels, shares, slot_pattern
from sdm_jax.data.sources import registry
from sdm_jax.errors import UserError
from tests.helpers import own_videos, prepared, write_videos


@pytest.mark.parametrize("seed", range(20))
def test_patterns_give_exact_shares_and_never_stray_far(seed):
    rng = np.random.default_rng(seed)
    weights = rng.integers(1, 30, size=rng.integers(1, 6)).tolist()
    shares = [Fraction(weight, sum(weights)) for weight in weights]
    pattern = np.array(slot_pattern(shares, batch_size=1))
    for i, share in enumerate(shares):
        counts = np.cumsum(pattern == i)
        assert counts[-1] == share * len(pattern)
        assert np.abs(counts - float(share) * np.arange(1, len(pattern) + 1)).max() <= 2


def test_weights_that_never_repeat_are_refused():
    with pytest.raises(UserError, match="rounder"):
        slot_pattern([Fraction(1, 10**9), 1 - Fraction(1, 10**9)], 8)


def test_every_source_can_be_mixed():
    assert tuple(registry.SOURCES) == NAMES


def test_the_papers_slots_are_two_static_scenes_a_static_camera_and_five_others():
    assert planned_labels(load_config("sdm")) == (0, 0, 1, 2, 2, 2, 2, 2)


@pytest.mark.parametrize(("weights", "batch_size"), [("synthetic", 8), ("synthetic:2,videos:3", 7)])
def test_the_planned_labels_are_those_that_training_draws(tmp_path, weights, batch_size):
    write_videos(tmp_path / "videos", [4] * 4)
    config, store = prepared(own_videos(tmp_path) | {"data.mix": weights, "batch_size": batch_size})
    tables = {store.table(name): share for name, share in shares(config).items()}
    streams = mix.make_streams(tables, config.data.kinds, 3)
    assert planned_labels(config) == mix.Sampler(streams, batch_size, 3, 0).labels
