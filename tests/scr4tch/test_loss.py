import dataclasses

import jax
import numpy as np
import pytest

from sdm_jax.config import load_config
from sdm_jax.scr4tch import scene
from sdm_jax.scr4tch.draws import Draws
from sdm_jax.scr4tch.learner import Learner
from sdm_jax.scr4tch.loss import Clip
from sdm_jax.scr4tch.model import cameras_of
from sdm_jax.scr4tch.parts import Parts
from tests.scr4tch.small import FRAMES, draws, network

OBJECTIVE = Learner.of(load_config("scr4tch_smoke")).objective


@pytest.fixture(scope="module")
def net():
    return network()


def test_each_split_is_rendered_with_the_others_camera(net):
    fixed = draws(net)
    latents = jax.jit(net.bootstrap)(FRAMES, 1, fixed.splits)
    in_a = np.isin(np.arange(16), fixed.splits[0]).reshape(4, 4).repeat(4, 0).repeat(4, 1)

    def error_in_a(cameras):
        errors = OBJECTIVE._latent_errors(net, FRAMES, fixed, latents, cameras, [fixed.kept])
        return (in_a[..., None] * errors**2).sum()

    of_a, of_b = jax.jit(jax.grad(error_in_a))(latents.cameras)
    assert of_b.all() and not of_a.any()


def test_routing_lets_cameras_learn_from_static_pixels_of_the_undeformed_render_alone(net):
    fixed = draws(net, kept=2)
    latents = jax.jit(net.bootstrap)(FRAMES, 1, fixed.splits)
    lifted = jax.jit(net.gaussian_pass)(FRAMES[::2], latents.cameras[0, ::2])
    decoded = 0.02 * np.random.default_rng(0).standard_normal((3, 7), np.float32)

    def loss(decoded, outputs, static, routed, moving):
        rest = latents, moving, cameras_of(decoded), lifted[0], outputs
        _, terms = OBJECTIVE._gaussians(net, Clip(FRAMES, fixed._replace(routed=routed), *rest))
        return static * terms["static"] + (1 - static) * terms["dynamic"]

    gradient = jax.jit(jax.grad(loss, (0, 1)))

    def learns(static, routed, moving):
        """Whether each view's camera does, and whether the Gaussians do."""
        masks = np.full((3, 16, 16), moving, np.float32)
        cameras, gaussians = gradient(decoded, lifted[1], float(static), routed, masks)
        return *cameras.any(axis=-1).tolist(), bool(gaussians.any())

    assert learns(static=True, routed=True, moving=0) == (True, True, True, True)
    assert learns(static=True, routed=True, moving=1) == (False, False, False, False)
    assert learns(static=True, routed=False, moving=1) == (False, False, False, True)
    assert learns(static=False, routed=True, moving=0) == (False, False, False, True)


def test_the_gaussian_pass_sends_no_gradient_to_cameras(net):
    def total(cameras):
        return scene.lift(net, Parts(), FRAMES, cameras)[1].sum()

    at = jax.jit(jax.value_and_grad(total))
    (first, gradient), (second, _) = (at(np.eye(3, 16, i, np.float32)) for i in (0, 1))
    assert first != second and not gradient.any()


def test_each_switch_changes_or_removes_its_term(net, monkeypatch):
    """Each pass is compiled once, and not once for each switch."""
    passes = {}

    def compiled(self, name):
        return passes.setdefault(name, jax.jit(original(self, name)))

    original, fixed = type(net).__getattr__, draws(net, kept=2, routed=True)
    monkeypatch.setattr(type(net), "__getattr__", compiled)
    quick = dict(rasterise=jax.jit(OBJECTIVE.rasterise), augment=lambda key, frames: frames)

    def terms(**off):
        objective = dataclasses.replace(OBJECTIVE, parts=Parts(**off), **quick)
        return objective.stage_two(net, FRAMES, fixed, np.float32(0.5), rendered=True)

    whole = terms()
    changed = dict(exchange="latent", explicit_cameras="latent", intrinsics="reprojection")
    changed |= dict(context_only="static", deformation="dynamic", mask_gate="dynamic")
    for part, term in (changed | dict(routing="static")).items():
        assert terms(**{part: False})[term] != whole[term], part
    left = terms(masks=False, reprojection=False, distillation=False, consistency=False)
    assert left.keys() == {"latent", "moving", "static", "dynamic", "overflow"} < whole.keys()
    assert left["moving"] == 0 < whole["moving"]


def test_nested_dropout_follows_its_law(net):
    def kept(nested):
        keys = jax.random.split(jax.random.key(0), 4000)
        model = net.model.clone(motion_tokens=64)
        return np.asarray(jax.jit(jax.vmap(lambda x: Draws.of(x, model, 3, nested).kept))(keys))

    counts = kept(True)
    assert (counts == 0).mean() == pytest.approx(0.25, abs=0.02) and counts.max() == 64
    assert np.median(counts[counts > 0]) == pytest.approx(65**0.5, abs=1.1)
    assert (kept(False) == 64).all()
