import numpy as np
import pytest

from sdm_jax.errors import UserError
from sdm_jax.evaluation.probemotion.scoring import Scorer, resample, split_validation
from sdm_jax.evaluation.probemotion.task import Example, Problem, Task


def problem(targets, classes=0):
    """Three clips a video."""
    examples = [Example("s", f"{i // 3:03d}", 3 + i % 3, y) for i, y in enumerate(targets)]
    return Problem("p", examples[:300], examples[300:], classes)


def test_validation_takes_a_fifth_of_the_videos_whole():
    whole = problem(range(600))
    train, validation = split_validation(whole)
    assert sorted(train + validation) == whole.train and len(validation) == 60
    assert not {x.video for x in train} & {x.video for x in validation}


def test_too_few_videos_are_refused():
    with pytest.raises(UserError, match="has 1 training videos"):
        split_validation(problem(range(3)))


def test_the_bootstrap_gives_the_standard_error_over_videos():
    errors = np.random.default_rng(0).exponential(size=400)
    means = resample(errors.repeat(3), np.arange(400).repeat(3), seed=0)
    assert means.std() == pytest.approx(errors.std() / 20, rel=0.1)


def test_a_tasks_accuracy_is_the_mean_of_its_problems():
    rng = np.random.default_rng(0)
    x = rng.choice([-1.0, 1.0], size=(600, 4))
    problems = [problem((x[:, 0] > 0) * 1, 2), problem(rng.integers(2, size=600), 2)]
    scorer = Scorer(Task("t", "primary", 4, [], problems), epochs=10)
    score = scorer.score("d", 4, x)
    assert scorer.fits(x)[0].errors.max() == 0
    assert (score.metric, score.headline) == ("accuracy", True)
    assert score.validated == pytest.approx(75, abs=4) and score.best >= score.validated
    assert 1 < score.high - score.validated < 5 and 1 < score.validated - score.low < 5
