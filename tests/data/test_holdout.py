import pytest

from sdm_jax.data.holdout import assign_splits


def keys(count):
    return [f"{i:05d}" for i in range(count)]


@pytest.mark.parametrize(("videos", "held"), [(1, 0), (2, 1), (4, 2), (100, 10), (9000, 256)])
def test_a_tenth_is_held_out_within_limits(videos, held):
    assert sum(assign_splits(keys(videos), {}, lambda _: True).values()) == held


def test_unusable_videos_take_no_place():
    sides = assign_splits(keys(10), {}, lambda key: key >= "00008")
    assert [key for key, held in sides.items() if held] == ["00008"]


def test_no_video_changes_sides_when_others_come():
    before = assign_splits(keys(100)[50:], {}, lambda _: True)
    after = assign_splits(keys(100), before, lambda _: True)
    assert before.items() <= after.items() and sum(after.values()) == 10
