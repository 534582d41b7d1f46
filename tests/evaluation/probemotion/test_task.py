import collections

import numpy as np

from sdm_jax.evaluation.probemotion.task import (
    Example,
    balance_classes,
    balance_motion,
    choose_ends,
)


def examples(targets):
    return [Example("source", "video", i, target) for i, target in enumerate(targets)]


def kept(split):
    return [example.last for example in split]


def test_classes_are_cut_to_the_smallest_at_random_and_in_order():
    given = examples([0] * 50 + [1] * 5 + [2] * 9)
    balanced = balance_classes(given)
    assert collections.Counter(x.target for x in balanced) == {0: 5, 1: 5, 2: 5}
    assert kept(balanced) == sorted(set(kept(balanced))) == kept(balance_classes(given))
    assert kept(balanced)[:5] != list(range(5))


def test_the_top_quarter_is_kept_with_as_many_others():
    (train,) = balance_motion(examples(np.arange(100.0)[:, None]))
    assert len(set(kept(train))) == 50 and kept(train)[25:] == list(range(75, 100))


def test_the_training_threshold_holds_for_each_test_split():
    splits = [np.arange(100.0), np.arange(80.0), np.arange(70.0, 90)]
    _, slow, fast = balance_motion(*(examples(x[:, None]) for x in splits))
    assert len(slow) == 10 and kept(slow)[5:] == list(range(75, 80))
    assert len(fast) == 20


def test_units_and_constant_components_do_not_matter():
    targets = np.random.default_rng(0).normal(size=(40, 3)) * [1, 1, 0]
    plain, scaled = (balance_motion(examples(targets * x))[0] for x in (1, [1000, 1, 1]))
    assert kept(plain) == kept(scaled) and len(plain) == 20


def test_empty_splits_stay_empty():
    assert balance_classes([]) == []
    assert balance_motion([], []) == [[], []]
    assert balance_motion(examples(np.eye(2)), [])[1] == []


def test_windows_with_room_for_seven_frames_come_first():
    assert choose_ends("a", range(3, 9)) == [6, 7, 8]
    assert choose_ends("a", range(3, 8))[1:] == [6, 7]
    assert choose_ends("a", [4]) == [4] and choose_ends("a", []) == []


def test_the_choice_depends_on_the_video_alone():
    assert (
        choose_ends("a", range(99))
        == choose_ends("a", reversed(range(99)))
        != choose_ends("b", range(99))
    )
