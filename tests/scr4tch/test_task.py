import numpy as np

from sdm_jax.scr4tch.parts import Phase, Schedule
from sdm_jax.scr4tch.task import spaced_frames


def test_clips_are_evenly_spaced_and_use_every_gap_that_fits():
    rng = np.random.default_rng(0)
    for length, widest, gaps in [(3, 9, {1}), (8, 9, {1, 2, 3}), (50, 2, {1, 2}), (50, 1, {1})]:
        clips = np.array([spaced_frames(rng, length, 3, widest) for _ in range(500)])
        assert set(np.diff(clips).flat) == gaps and not np.diff(clips, 2).any()
        assert (clips.min(), clips.max()) == (0, length - 1)


def test_spacing_starts_again_at_the_border():
    schedule = Schedule(steps=6, border=2, unrendered=0.5, spacing=(1, 5))
    assert [schedule.phase(i) for i in range(6)] == [x for x in Phase for _ in range(2)]
    assert [schedule.widest_spacing(i) for i in range(6)] == [1, 3, 1, 2, 3, 4]


def test_each_phase_knows_its_first_step():
    assert Schedule(steps=7, border=2, unrendered=0.5, spacing=(1, 1)).phase_starts == (0, 2, 5)
    assert Schedule(steps=7, border=2, unrendered=0.0, spacing=(1, 1)).phase_starts == (0, 2, 2)
