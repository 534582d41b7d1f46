import numpy as np
import pytest
import torch

from sdm_jax.errors import UserError
from sdm_jax.evaluation.probemotion.scoring import (
    RATES,
    Scorer,
    Split,
    fit,
    resample,
    split_validation,
)
from sdm_jax.evaluation.probemotion.task import Example, Problem, Task

COUNT, WIDTH = 1500, 12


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


def descriptors(rng):
    """Correlated, off centre, and of very different sizes, with one constant column."""
    x = rng.normal(size=(COUNT, WIDTH)) @ (np.eye(WIDTH) + 0.2 * rng.normal(size=(WIDTH, WIDTH)))
    return np.c_[(x + 5) * np.logspace(-4, 3, WIDTH), np.full(COUNT, 0.1)], x


def splits(x, y):
    return [Split(x[rows], y[rows]) for rows in np.split(np.arange(len(x)), [800, 1000])]


def regress(x, y):
    return fit(*splits(x, y), classes=0, batch_size=64, epochs=100)


def test_the_rates_are_the_papers():
    expected = sorted([0.3, *(a * 10.0**b for a in (1, 2, 5) for b in range(-5, 0))])
    np.testing.assert_allclose(np.sort(RATES), expected, rtol=1e-6)


def test_a_planted_target_is_recovered_in_its_own_units():
    rng = np.random.default_rng(0)
    x, hidden = descriptors(rng)
    y = hidden @ rng.normal(size=(WIDTH, 3)) * [1, 100, 0.01] + [0, -50, 3]
    found = regress(x, y)
    assert found.best <= found.errors.mean() + 1e-9 < 1e-3
    assert (np.abs(found.predicted - y[1000:]).mean(axis=0) < 0.03 * y.std(axis=0)).all()


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_targets_score_about_one(seed):
    rng = np.random.default_rng(seed)
    x, hidden = descriptors(rng)
    found = regress(x, rng.permutation(hidden[:, :3]) * 7)
    assert found.errors.mean() == pytest.approx(1, abs=0.12)


@pytest.mark.parametrize("seed", range(3))
def test_a_noisy_target_scores_as_closed_form_ridge_does(seed):
    rng = np.random.default_rng(seed)
    x, hidden = descriptors(rng)
    y = hidden @ rng.normal(size=(WIDTH, 3)) + 3 * rng.normal(size=(COUNT, 3))
    train, validation, test = splits(*((v - v[:800].mean(0)) / v[:800].std(0) for v in (hidden, y)))
    gram, moment = train.x.T @ train.x, train.x.T @ train.y
    ridges = [np.linalg.solve(gram + a * np.eye(WIDTH), moment) for a in np.logspace(-2, 3, 11)]
    weights = min(ridges, key=lambda w: np.mean((validation.x @ w - validation.y) ** 2))
    expected = np.mean((test.x @ weights - test.y) ** 2)
    assert 0.2 < expected < 0.7
    assert regress(x, y).errors.mean() == pytest.approx(expected, abs=0.015)


def test_test_targets_have_no_say_in_the_validated_probe():
    rng = np.random.default_rng(0)
    x, hidden = descriptors(rng)
    y = hidden[:, :3]
    honest, reversed_ = regress(x, y), regress(x, np.r_[y[:1000], -y[1000:]])
    np.testing.assert_array_equal(honest.predicted, reversed_.predicted)
    assert reversed_.best < 1.2 and reversed_.errors.mean() > 3


@pytest.mark.parametrize("classes", [0, 4])
def test_the_probes_are_pytorchs_sgd_with_a_cosine(classes):
    """With the whole split as a batch, the order of examples plays no part."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=(COUNT, 1)) + 0.5 * rng.normal(size=(COUNT, 60))
    y = x[:, :2] + x[:, 2:4]
    x, y = ((v - v[:800].mean(0)) / v[:800].std(0) for v in (x, y))
    y = (y > 0) @ [1, 2] if classes else y
    train, validation, test = ([torch.tensor(v) for v in split] for split in splits(x, y))
    loss = torch.nn.functional.cross_entropy if classes else torch.nn.functional.mse_loss

    def error(layer, x, y):
        return ((layer(x).argmax(1) != y).double().mean() if classes else loss(layer(x), y)).item()

    scores = []
    for rate in RATES:
        layer = torch.nn.Linear(60, classes or 2, dtype=torch.float64)
        for parameter in layer.parameters():
            torch.nn.init.zeros_(parameter)
        sgd = torch.optim.SGD(layer.parameters(), float(rate) * 800 / 256, momentum=0.9)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(sgd, 8)
        for _ in range(8):
            sgd.zero_grad()
            loss(layer(train[0]), train[1]).backward()
            if not classes:
                torch.nn.utils.clip_grad_norm_(layer.parameters(), 5)
            sgd.step()
            cosine.step()
            scores.append((error(layer, *validation), error(layer, *test)))
    found = fit(*splits(x, y), classes, batch_size=800, epochs=8)
    np.testing.assert_allclose([found.validation, found.best], np.min(scores, axis=0), atol=1e-4)
