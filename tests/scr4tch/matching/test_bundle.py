import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from sdm_jax.scr4tch.matching import bundle
from sdm_jax.scr4tch.matching.bundle import Bundle, Tracks

FRAMES, POINTS, FOCAL = 5, 150, 200.0


def scene(seed):
    """True cameras and their exact tracks, projected in world coordinates."""
    rng = np.random.default_rng(seed)
    turns, steps = (np.cumsum(rng.normal(0, 0.06, (FRAMES, 3)), axis=0) for _ in range(2))
    rotations = Rotation.from_rotvec(turns - turns[0]).as_matrix()
    true = Bundle(rotations, steps - steps[0], FOCAL, rng.uniform(0.4, 1.6, (FRAMES, POINTS)))
    points = rng.uniform(-100, 100, (FRAMES, POINTS, 2))
    own = np.insert(points / FOCAL, 2, 1, axis=-1) / true.disparity[..., None]
    places = np.einsum("tij,tmj->tmi", rotations, own) + true.centres[:, None]
    others = (np.arange(FRAMES)[:, None] + [1, 2, 3]) % FRAMES
    offsets = places[:, None] - true.centres[others][:, :, None]
    seen = np.einsum("tkij,tkmi->tkmj", rotations[others], offsets)
    matches = FOCAL * seen[..., :2] / seen[..., 2:]
    return true, Tracks(points, others, matches, np.ones(matches.shape[:-1]))


def test_the_derivatives_are_those_of_the_errors():
    (true, tracks), h = scene(0), 1e-6
    errors, by_camera, by_point = bundle._derivatives(true, tracks)
    assert np.abs(errors).max() < 1e-9

    def slope(**changes):
        return bundle._derivatives(true._replace(**changes), tracks)[0][0, 0] / h

    found = []
    for frame in (0, tracks.neighbours[0, 0]):
        for change in h * np.eye(6):
            rotations, centres = true.rotations.copy(), true.centres.copy()
            centres[frame] += rotations[frame] @ change[3:]
            rotations[frame] = rotations[frame] @ Rotation.from_rotvec(change[:3]).as_matrix()
            found.append(slope(rotations=rotations, centres=centres))
    np.testing.assert_allclose([*found, slope(focal=FOCAL * (1 + h))], by_camera[0, 0], atol=0.01)
    np.testing.assert_allclose(slope(disparity=true.disparity + h), by_point[0, 0], atol=0.01)


@pytest.mark.parametrize("seed", range(4))
def test_cameras_and_the_focal_length_are_found_among_false_matches(seed):
    (true, tracks), rng = scene(seed), np.random.default_rng(seed)
    tracks.matches[:, :, : POINTS // 5] += rng.normal(0, 10, (FRAMES, 3, POINTS // 5, 2))
    errors = Rotation.from_rotvec(
        rng.normal(0, 0.01, (FRAMES, 3)) * np.sign(range(FRAMES))[:, None]
    )
    start = Bundle(
        true.rotations @ errors.as_matrix(), true.centres, 1.15 * FOCAL, 1 + 0 * true.disparity
    )
    found = bundle.adjust(start, tracks, np.zeros(FRAMES - 1, bool))
    assert Rotation.from_matrix(found.rotations.mT @ true.rotations).magnitude().max() < 1e-3
    assert found.focal == pytest.approx(FOCAL, rel=0.01)
    scale = np.median(found.disparity / true.disparity)
    np.testing.assert_allclose(scale * found.centres, true.centres, atol=2e-3)
