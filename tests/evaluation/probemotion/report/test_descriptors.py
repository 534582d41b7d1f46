import math

import pytest

from sdm_jax.evaluation.probemotion.tables import label, shortlist
from tests.evaluation.probemotion.report import invented


def test_every_descriptor_has_a_label_of_its_own():
    names = [*invented.OURS, *invented.OTHERS]
    assert len({label(x) for x in names}) == len(names)
    assert label("mean_diff_all_pairs_all_blocks") == "Mean-patch difference, all pairs, all blocks"
    assert label("external_cls_diff") == "External, cls_diff"


@pytest.mark.parametrize(
    ("metric", "best"), [("mse", "cls_diff"), ("accuracy", "mean_concat_all_blocks")]
)
def test_the_shortlist_keeps_the_headline_and_strongest_baselines(metric, best):
    values = dict(external_x=0.1, mean_concat=math.nan, cls_diff=0.2, mean_concat_all_blocks=0.9)
    values |= dict(cls_concat=0.5, mean_diff=0.6, untrained_both=0.1, primary=0.4)
    scores = [invented.score("t", name, x, metric=metric) for name, x in values.items()]
    scores.append(invented.score("t", "residual", 0.3, frames=2, metric=metric))
    kept = [x.descriptor for x in shortlist(scores)]
    assert kept == ["primary", "untrained_both", best, "cls_concat", "mean_diff", "external_x"]
