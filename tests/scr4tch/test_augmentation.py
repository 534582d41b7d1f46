import jax
import numpy as np

from sdm_jax.scr4tch.augmentation import Augmentation, rotate_hue

CLIP = np.tile(np.random.default_rng(0).random((16, 16, 3), np.float32), (200, 1, 1, 1))


def changed(**settings):
    augment = Augmentation(**dict(jitter=0, gray=0, blur=0) | settings)
    return np.asarray(jax.jit(augment)(jax.random.key(0), CLIP))


def test_grey_comes_at_its_chance_and_leaves_the_other_frames_alone():
    frames = changed(gray=0.7)
    grey = np.ptp(frames, axis=-1).max(axis=(1, 2)) == 0
    assert 0.6 < grey.mean() < 0.8 and (frames[~grey] == CLIP[~grey]).all()
    assert (frames[grey, ..., 0] >= CLIP[0].min(axis=-1) - 1e-6).all()
    assert (frames[grey, ..., 0] <= CLIP[0].max(axis=-1) + 1e-6).all()


def test_jitter_differs_by_frame_unless_the_clip_shares_it():
    own, shared = changed(jitter=1), changed(jitter=1, per_frame=False)
    assert len(np.unique(own.mean(axis=(1, 2, 3)))) > 190 and 0 <= own.min() < own.max() <= 1
    assert (shared == shared[0]).all() and not np.allclose(shared, CLIP, atol=0.01)


def test_a_third_of_a_turn_takes_red_to_green():
    np.testing.assert_allclose(rotate_hue(np.eye(3), 1 / 3), np.eye(3)[[1, 2, 0]], atol=1e-6)
