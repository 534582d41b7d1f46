"""The PyTorch oracle against values worked out by hand and PyTorch's own attention."""

import pytest

pytest.importorskip("torch")

import torch
from torch.testing import assert_close

from sdm_jax.performance import oracle

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_paper_size_has_128m_parameters():
    with torch.device("meta"):
        model = oracle.Oracle(9216, 768, 12, 4, 2)
    blocks = 12 * (16 * 768**2 + 19 * 768)
    fusion, head = 9217 * 768 + 769 * 768, 769 * 9216
    tokens_and_norms = 2 * (5 + 4) * 768
    count = sum(p.numel() for p in model.parameters())
    assert count == blocks + fusion + head + tokens_and_norms == 128_191_488


def test_rope_angles_at_row_two_column_three():
    assert_close(oracle.angles_2d((4, 4), 4, CPU)[11], torch.tensor([2, 0.2, 3, 0.3]))
    expected = torch.tensor([1, 0.1, 2, 0.43089, 0.09283, 3, 0.64633, 0.13925])
    assert_close(oracle.angles_3d((4, 4), 8, CPU)[16 + 11], expected)


def test_quarter_turn_pairs_channels_half_a_head_apart():
    turned = oracle.rotate(torch.tensor([[1.0, 2, 3, 4]]), torch.tensor([[torch.pi / 2, 0]]))
    assert_close(turned, torch.tensor([[-3.0, 2, 1, 4]]))


def test_attention_matches_torch():
    ours, theirs = oracle.Attention(16, 2), torch.nn.MultiheadAttention(16, 2, batch_first=True)
    theirs.in_proj_weight.data = torch.cat([ours.q.weight, ours.k.weight, ours.v.weight])
    theirs.in_proj_bias.data = torch.cat([ours.q.bias, ours.k.bias, ours.v.bias])
    theirs.out_proj = ours.out
    x, context = torch.randn(2, 3, 16), torch.randn(2, 5, 16)
    assert_close(ours(x, context, None, None), theirs(x, context, context)[0])


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        ([0], {}, 4),
        ([1], {}, 25 + 0.5 * 9),
        ([2], {}, 25),
        ([0, 1, 2, 2], {}, (4 + 29.5 + 25 + 25) / 4),
        ([0, 1], {"static_scene": False}, (25 + 29.5) / 2),
        ([0, 1], {"static_camera": False}, (4 + 25) / 2),
        ([1], {"static_camera_weight": 1.0}, 25 + 9),
        ([0, 1, 2], {"distance": "l1"}, (2 + 6.5 + 5) / 3),
    ],
)
def test_loss_by_hand(labels, options, expected):
    ones = torch.ones(len(labels), 1, 4, 3)
    features = torch.cat([0 * ones, ones], dim=1)
    output = oracle.Output(torch.empty(0), torch.empty(0), once=3 * ones, twice=6 * ones)
    value = oracle.loss(output, features, torch.tensor(labels), **options)
    assert value.item() == pytest.approx(expected)


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("pair_mixing", [False, True])
def test_later_frames_do_not_change_earlier_transitions(joint, pair_mixing):
    model = oracle.Oracle(6, 16, 2, 2, 1, joint=joint, pair_mixing=pair_mixing, grid=(3, 3))
    features = torch.randn(2, 4, 9, 6)
    whole = model(features)
    assert [field.shape for field in whole] == [(2, 3, 16)] * 2 + [(2, 3, 9, 6)] * 2
    for long, short in zip(whole, model(features[:, :3]), strict=True):
        assert_close(long[:, :2], short)


def test_autocast_gives_nearly_the_same_loss_in_float32():
    model = oracle.Oracle(6, 16, 2, 1, 1, pair_mixing=True, grid=(3, 3))
    features, labels = torch.randn(3, 3, 9, 6), torch.arange(3)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        value = oracle.loss(model(features), features, labels)
    assert_close(value, oracle.loss(model(features), features, labels), rtol=0.01, atol=0)
    value.backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())
