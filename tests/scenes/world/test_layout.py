import numpy as np
from scipy.spatial.transform import Rotation

from sdm_jax.scenes.world.layout import Move, draw_cameras, follow_points


def moves(move, count=300):
    """Each draw's step [3] and rotation vector in degrees [3]."""
    rng = np.random.default_rng(0)
    poses = [np.linalg.solve(*draw_cameras(rng, move, 2).camera_to_world) for _ in range(count)]
    turns = Rotation.from_matrix([pose[:3, :3] for pose in poses]).as_rotvec(degrees=True)
    return np.array([pose[:3, 3] for pose in poses]), turns


def test_free_turns_and_steps_are_independent_and_span_all_speeds():
    steps, turns = moves(Move.FREE)
    assert np.abs(np.corrcoef(steps.T, turns.T)[:3, 3:]).max() < 0.2
    sizes = np.linalg.norm(turns, axis=1)
    assert sizes.min() < 0.3 and sizes.max() > 12


def test_an_orbit_turns_against_its_step_and_a_drive_goes_ahead():
    steps, turns = moves(Move.ORBIT)
    assert np.corrcoef(steps[:, 0], turns[:, 1])[0, 1] < -0.8
    steps, _ = moves(Move.DRIVE)
    assert (np.abs(steps[:, 2]) > 3 * np.abs(steps[:, :2]).max(axis=1)).all()


def test_a_following_camera_keeps_its_subject_in_one_place():
    rng = np.random.default_rng(0)
    subject = np.array([0, 1, 0]) + rng.normal(0, 0.1, (5, 3))
    poses = follow_points(draw_cameras(rng, Move.FREE, 5), subject).camera_to_world
    seen = np.einsum("ti,tij->tj", subject - poses[:, :3, 3], poses[:, :3, :3])
    assert np.ptp(seen[:, :2] / seen[:, 2:], axis=0).max() < 1e-9
