import jax
import numpy as np
import pytest

from sdm_jax.evaluation.scr4tch import metrics
from sdm_jax.scr4tch import geometry
from sdm_jax.scr4tch.cues import SHRINK
from sdm_jax.scr4tch.matching import matched
from tests.scr4tch import films

CONTEXTS = np.array([0, 2])


def test_a_walk_gives_its_cameras_and_depth_and_nothing_moves():
    clip = films.walking(3)
    found = matched.estimate(clip.frames, CONTEXTS)
    ours, true = (
        metrics.steps(geometry.poses_of(found.cameras)),
        metrics.steps(clip.camera_to_world),
    )
    turns = metrics.rotation_errors(true, np.tile(np.eye(4), (2, 1, 1)))
    assert turns.min() > 2 and (metrics.rotation_errors(ours, true) < 0.15 * turns).all()
    assert metrics.direction_errors(ours[:, :3, 3], true[:, :3, 3], folded=False).max() < 10
    ratio = np.log(found.disparity * clip.depth[:, ::SHRINK, ::SHRINK])
    assert np.median(np.abs(ratio - np.median(ratio))) < 0.3 * np.log(clip.depth).std()
    assert (found.mask_logits > 0).mean() < 0.02


def test_a_fixed_camera_stays_put_and_the_mover_is_marked_and_carried():
    frames, masks = films.sliding(3)
    found, masks = matched.estimate(frames, CONTEXTS), masks[:, ::SHRINK, ::SHRINK]
    assert not found.cameras.centre.any() and np.abs(found.cameras.quaternion[:, 1:]).max() < 1e-3
    assert metrics.mask_scores(found.mask_logits > 0, masks)["IoU"] > 0.6
    assert found.disparity[masks].mean() > 1.15 * found.disparity[~masks].mean()
    pixels = found.moves[:, 0][:, masks[0]] * found.cameras.focal[0] * films.WIDTH
    np.testing.assert_allclose(
        np.median(pixels, axis=1), films.STEP * np.outer(range(3), [1, 0, 0]), atol=0.5
    )


@pytest.mark.parametrize(("degrees", "step"), [(20, 0.6), (35, 1), (90, 2)])
def test_a_pan_gives_its_lens_and_its_turn_and_no_travel(degrees, step):
    found = matched.Matched.of(films.panning(4, degrees, step), 3).bundle
    lens = 2 * np.degrees(np.arctan(films.WIDTH / 2 / found.focal))
    yaw = np.degrees(np.arcsin(found.rotations[-1, 0, 2]))
    assert (lens, yaw) == pytest.approx((degrees, 3 * step), rel=0.06) and not found.centres.any()


def test_a_rolling_shutter_gives_no_depth_and_no_jumps():
    found = matched.Matched.of(films.panning(6, 60, 3, sway=0.5), 3)
    estimate = found.estimate(range(3, 6), CONTEXTS)
    assert np.linalg.norm(np.diff(found.bundle.centres, axis=0), axis=1).max() < 0.004
    assert estimate.disparity.max() < 1.3 * estimate.disparity.min()
    assert (estimate.mask_logits > 0).mean() < 0.1


def test_a_blank_wall_before_a_fast_camera_does_not_move():
    frames = films.panning(3, 60, 6)
    frames[:, : films.HEIGHT] = np.random.default_rng(0).normal(200, 1, frames[:, ::2].shape)
    assert (matched.estimate(frames, CONTEXTS).mask_logits > 0).mean() < 0.02


@pytest.mark.parametrize("seed", range(8))
def test_blank_noisy_and_unrelated_frames_of_any_shape_give_finite_values(seed):
    rng = np.random.default_rng(seed)
    shape = (*2 * rng.choice([32, 33, 47, 150], 2), 3)
    kinds = [
        np.zeros(shape, "u1"),
        np.full(shape, 255, "u1"),
        rng.integers(256, size=shape, dtype="u1"),
    ]
    kinds += [films.texture(x, *shape[:2]) for x in (1, 2)]
    frames = np.array([kinds[i] for i in rng.integers(5, size=rng.integers(2, 5))])
    found = matched.estimate(frames, np.array([0, len(frames) - 1]))
    assert all(x.dtype == np.float32 and np.isfinite(x).all() for x in jax.tree.leaves(found))
    assert found.disparity.min() > 0


@pytest.mark.parametrize("intruder", [np.zeros((192, 192, 3), "u1"), films.texture(0, 192, 192)])
def test_a_frame_that_matches_nothing_stands_still_and_spoils_no_other(intruder):
    clip = films.walking(3)
    found = matched.Matched.of(np.array([*clip.frames, intruder]), 4)
    estimate = found.estimate(range(4), np.array([0, 3]))
    ours, true = (
        metrics.steps(geometry.poses_of(estimate.cameras)),
        metrics.steps(clip.camera_to_world),
    )
    assert found.lost.tolist() == [False, False, True]
    np.testing.assert_allclose(ours[2], np.eye(4), atol=1e-5)
    assert metrics.direction_errors(ours[:2, :3, 3], true[:, :3, 3], folded=False).max() < 10
    assert (estimate.mask_logits > 0).mean() < 0.02 and not estimate.moves[3].any()
