"""The rearranged JAX model against the literal PyTorch one, in float32."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
import torch

from sdm_jax.labels import Label
from sdm_jax.performance import oracle
from sdm_jax.sdm.exports import to_torch
from sdm_jax.sdm.loss import Objective
from sdm_jax.sdm.model import SDM, init_params
from sdm_jax.sdm.rules import OPTIONS
from sdm_jax.sdm.variants import Rewired
from tests.models import random_tree

SCENE, CAMERA, NONE = Label
MIXED = (SCENE, SCENE, CAMERA, NONE)
SIZE = dict(channels=20, width=32, heads=2, extractor_depth=2, predictor_depth=2, grid=(3, 3))
# Labels, losses and variants do not depend on the depth, and this compiles in half the time.
SHALLOW = dict(extractor_depth=1, predictor_depth=1)


@functools.cache
def twins(**options):
    """Both models with the same weights."""
    model = (Rewired if options.keys() & OPTIONS else SDM)(**(SIZE | options), dtype="float32")
    shapes = jax.eval_shape(functools.partial(init_params, model), jax.random.key(0))
    params = random_tree(shapes, np.random.default_rng(0))
    torch.manual_seed(0)
    literal = oracle.Oracle(**(SIZE | options))
    weights = {name: torch.from_numpy(value) for name, value in to_torch(params).items()}
    assert not literal.load_state_dict(weights, strict=False).unexpected_keys
    return model, params, literal


def clips(count, frames=4, patches=9):
    shape = (count, frames, patches, SIZE["channels"])
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


def assert_close(ours, theirs, name, floor):
    np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=1e-4, atol=floor, err_msg=name)


def assert_same_loss_and_gradients(labels, pattern, options=None, objective=None, **speed):
    model, params, literal = twins(**(options or {}))
    model, objective = model.clone(**speed), objective or Objective()
    features, labels = clips(len(labels)), np.array(labels)
    loss, grads = jax.jit(
        jax.value_and_grad(lambda p: objective.loss(model, p, features, labels, pattern))
    )(params)

    literal.zero_grad()
    inputs = torch.from_numpy(features)
    flags = dataclasses.asdict(objective)
    expected = oracle.loss(literal(inputs), inputs, torch.from_numpy(labels), **flags)
    expected.backward()

    assert_close(loss, expected, "loss", floor=0)
    grads = to_torch(grads)
    for name, weight in literal.named_parameters():
        # The weights that we leave out must have no gradient in the literal model.
        assert_close(grads.get(name, 0 * weight.grad), weight.grad, name, floor=2e-6)


ARCHITECTURES = [
    {},
    SHALLOW | dict(joint=True),
    SHALLOW | dict(pair_mixing=True),
    dict(joint=True, pair_mixing=True, registers=0, width=40),
]


@pytest.mark.parametrize("options", ARCHITECTURES, ids=str)
def test_tokens_and_predictions(options):
    model, params, literal = twins(**options, grid=(3, 5))
    features = clips(2, frames=5, patches=15)

    def run(sdm):
        tokens, once, twice = sdm(features)
        return *tokens, sdm.head(once), sdm.head(twice)

    ours = jax.jit(lambda p: model.apply({"params": p}, method=run))(params)
    theirs = literal(torch.from_numpy(features))
    for name, value in zip(theirs._fields, ours, strict=True):
        assert_close(value, getattr(theirs, name), name, floor=2e-5)


@pytest.mark.parametrize("label", Label, ids=lambda label: label.name)
def test_each_label_alone(label):
    assert_same_loss_and_gradients([label] * 2, [label], SHALLOW)


def test_labels_in_any_order():
    assert_same_loss_and_gradients([NONE, SCENE, CAMERA, SCENE, NONE], None, SHALLOW)


def test_the_papers_architecture():
    assert_same_loss_and_gradients(MIXED * 2, MIXED)


def test_joint_extraction():
    assert_same_loss_and_gradients(MIXED * 2, MIXED, SHALLOW | dict(joint=True))


def test_pair_mixing_rematerialised_and_unrolled():
    options = SHALLOW | dict(pair_mixing=True)
    assert_same_loss_and_gradients(MIXED * 2, MIXED, options, remat=True, unroll=2)


@pytest.mark.parametrize(
    "variant",
    [
        dict(static_scene=False, static_camera_weight=0.1),
        dict(static_camera=False),
        dict(distance="l1"),
    ],
    ids=str,
)
def test_each_loss(variant):
    assert_same_loss_and_gradients(MIXED * 2, MIXED, SHALLOW, Objective(**variant))


@pytest.mark.parametrize("distance", ["mse", "l1"])
def test_held_out_diagnostics(distance):
    model, params, literal = twins(**SHALLOW)
    features, labels = clips(3), np.array([SCENE, CAMERA, NONE])
    objective = Objective(distance=distance)
    ours = jax.jit(lambda p: objective.diagnose(model, p, features, labels))(params)

    inputs = torch.from_numpy(features)
    own = literal(inputs)
    angles = oracle.angles_2d((3, 3), literal.pairs, inputs.device)
    for i in range(3):
        clip, other = inputs[i : i + 1], (i + 1) % 3
        source = literal.fusion(clip[0, :-1])
        once = literal.primary_predictor(source, own.primary[other, :, None], angles)
        twice = literal.residual_predictor(once, own.residual[other, :, None], angles)
        predictions = dict(
            loss=(own.once[i : i + 1], own.twice[i : i + 1]),
            no_change=(clip[:, :-1], clip[:, :-1]),
            shuffled=(literal.head(once)[None], literal.head(twice)[None]),
        )
        for name, maps in predictions.items():
            output = oracle.Output(None, None, *maps)
            expected = oracle.loss(
                output, clip, torch.from_numpy(labels[i : i + 1]), distance=distance
            )
            assert_close(ours[name][i], expected, name, floor=0)
