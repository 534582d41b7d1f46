import pytest
import torch

from sdm_jax.performance import oracle
from sdm_jax.performance.torch_jobs import Baseline

MIXED = [0, 0, 1, 2, 2]


@pytest.mark.parametrize(
    ("labels", "architecture", "objective"),
    [
        (MIXED, {}, {}),
        (MIXED, dict(joint=True), dict(distance="l1")),
        (MIXED, dict(pair_mixing=True), dict(static_scene=False)),
        (MIXED, {}, dict(static_camera=False)),
        ([0, 0], {}, {}),
        ([2], {}, {}),
    ],
)
def test_the_baseline_has_the_oracles_loss_and_gradients(labels, architecture, objective):
    torch.manual_seed(0)
    literal = oracle.Oracle(20, 32, 2, 2, 2, **architecture, grid=(3, 3))
    codes = torch.randint(-127, 128, (len(labels), 4, 9, 20), dtype=torch.int8)
    scales = torch.rand(len(labels), 4, 20) / 50
    features = codes * scales[:, :, None]
    expected = oracle.loss(literal(features), features, torch.tensor(labels), **objective)
    found = Baseline(literal, labels, **objective)(codes, scales)
    torch.testing.assert_close(found, expected)
    ours, theirs = (
        torch.autograd.grad(x, list(literal.parameters()), materialize_grads=True)
        for x in (found, expected)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-6)
