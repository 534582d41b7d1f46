import numpy as np
import pytest

from sdm_jax.errors import UserError
from sdm_jax.evaluation.labels import fitting
from sdm_jax.video.looks import DETAIL, SIDE, Looks


def test_near_copies_and_named_groups_are_joined_through_each_other():
    looks = np.random.default_rng(0).integers(20, 200, (6, 1, 3, SIDE, SIDE), np.uint8)
    looks[1], looks[5] = looks[0] - 3, looks[4]
    looks[5, 0, 0, 0, 7] += 30  # This is another event in front of the same fixed camera.
    looks = [Looks(x, np.zeros((1, DETAIL, DETAIL), np.uint8)) for x in looks]
    a, b, c, *others = fitting.related(looks, ["", "x", "x", "", "", "y"])
    assert a == b == c and len({a, *others}) == 4


@pytest.mark.parametrize("classes", [[], ["a", "b", "c"]])
def test_groups_stay_whole_and_every_part_gets_its_share(classes):
    groups = np.repeat(np.arange(30), 2)
    labels = groups // 10 if classes else groups / 7
    parts = fitting.assign_parts(groups, labels, classes)
    assert (parts[::2] == parts[1::2]).all()
    assert (np.histogram2d(parts, groups // 10, (5, 3))[0] == 4).all()


def test_the_test_split_has_a_rare_class_and_a_rarer_one_is_named():
    labels = np.array([0] * 17 + [1] * 3)
    parts = fitting.assign_parts(np.arange(20), labels, ["a", "b"])
    assert (parts[17:] == fitting.TEST).sum() == 1
    with pytest.raises(UserError, match="'b' has 2"):
        fitting.assign_parts(np.minimum(np.arange(20), 18), labels, ["a", "b"])
