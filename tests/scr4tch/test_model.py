"""The information barriers, by gradient. Each test also shows the path that is meant to be open."""

import functools

import chex
import jax
import numpy as np
import pytest

from sdm_jax.scr4tch import layers, scene
from sdm_jax.scr4tch.model import Network
from sdm_jax.scr4tch.parts import Parts
from tests.scr4tch.small import FRAMES, draws, network


def reach(function, x, *others):
    """Where `x` changes the result at all."""
    gradient = jax.jit(jax.grad(lambda *x: jax.numpy.sin(function(*x)).sum()))(x, *others)
    assert np.isfinite(gradient).all()
    return np.asarray(gradient) != 0


@pytest.fixture(scope="module")
def net():
    return network({"model.flow_cues": True, "model.depth": 3})


@functools.partial(jax.jit, static_argnums=0)
def bootstrap(model, params, splits):
    return Network(model, params).bootstrap(FRAMES, 1, splits)


@pytest.fixture(scope="module")
def latents(net):
    return bootstrap(net.model, net.params, draws(net).splits)


def test_a_splits_camera_never_sees_the_other_split(net):
    @jax.jit
    @jax.grad
    def gradient(frames, splits, side):
        return jax.numpy.sin(net.bootstrap(frames, 1, splits).cameras[side]).sum()

    for quadrants in ([0, 3, 1, 2], [0, 1, 2, 3], [2, 0, 3, 1]):
        splits = np.asarray(layers.split_patches(np.array(quadrants), 4))
        for side in (0, 1):
            seen = layers.patchify(np.asarray(gradient(FRAMES, splits, side)), 4)
            assert np.isfinite(seen).all()
            assert seen[:, splits[side]].all() and not seen[:, splits[1 - side]].any()


def test_a_latent_render_reads_no_target_and_each_split_its_given_camera(net, latents):
    splits = draws(net).splits

    def first_split(frames, cameras):
        images = scene.latent_images(net, frames, cameras, latents, 2, splits)
        return jax.numpy.sin(layers.patchify(images, 4)[:, splits[0]]).sum()

    frames, cameras = jax.jit(jax.grad(first_split, (0, 1)))(FRAMES, latents.cameras)
    assert frames[::2].all() and not frames[1].any()
    assert cameras[0].all() and not cameras[1].any()


@pytest.mark.parametrize("context_only", [True, False])
def test_gaussians_never_see_targets(net, latents, context_only):
    def outputs(frames):
        return scene.lift(net, Parts(context_only=context_only), frames, latents.cameras[0])[1]

    assert reach(outputs, FRAMES).any(axis=(1, 2, 3)).tolist() == [True, not context_only, True]


def test_dropped_tokens_change_nothing(net, latents):
    features = np.asarray(latents.features[::2])

    def results(motion, times, kept):
        changed = latents._replace(motion=motion, times=times)
        images = scene.latent_images(net, FRAMES, latents.cameras, changed, kept, draws(net).splits)
        return images, scene.deform(net, Parts(), features, changed, kept)

    @jax.jit
    @functools.partial(jax.grad, argnums=(0, 1))
    def gradient(motion, times, kept, which):
        images, moves = (jax.numpy.sin(x).sum() for x in results(motion, times, kept))
        return which * images + (1 - which) * moves

    for which in (0.0, 1.0):
        for kept in (0, 1, 2):
            motion, times = gradient(latents.motion, latents.times, kept, which)
            assert motion.any(axis=-1).tolist() == [kept > 0, kept > 1]
            assert times.any() == (kept > 0)


def test_nothing_moves_at_its_own_time_or_outside_the_mask(net, latents):
    logits = np.where(np.arange(16) < 8, -200.0, 2.0) * np.ones((3, 16, 1), np.float32)
    deform = jax.jit(functools.partial(scene.deform, net, Parts()))
    moves = np.asarray(deform(latents.features[::2], latents._replace(mask_logits=logits), 2))
    assert not moves[0, 0].any() and not moves[2, 1].any() and not moves[..., :8, :].any()
    assert moves[1, ..., 8:, :].all()


def test_times_stay_apart_whatever_all_the_views_share(net, latents):
    head = dict(kernel=net.params["time_out"]["kernel"], bias=np.float32([20]))
    times = bootstrap(net.model, net.params | dict(time_out=head), draws(net).splits).times
    np.testing.assert_allclose(times, latents.times, atol=1e-3)
    assert times.std() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("alternate", [True, False])
def test_a_loop_over_the_layers_gives_what_they_do_one_by_one(monkeypatch, alternate):
    rng, model = np.random.default_rng(0), layers.Transformer(4, 2, np.float32, alternate, True)
    inputs = [rng.normal(size=(2, 3, 8)), rng.normal(size=(1, 4, 8))], rng.random((10, 10)) < 0.7
    shapes = jax.eval_shape(model.init, jax.random.key(0), *inputs)
    weights = jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape), shapes)
    unrolled = jax.jit(lambda *x: model.apply(*x))(weights, *inputs)
    monkeypatch.setattr(layers, "UNROLLED", 0)
    traced = jax.jit(lambda *x: model.apply(*x)).trace(weights, *inputs)
    assert any(x.primitive.name == "scan" for x in traced.jaxpr.eqns)
    chex.assert_trees_all_close(traced.lower().compile()(weights, *inputs), unrolled, atol=1e-5)
