import dataclasses

import jax
import numpy as np
import pytest

from sdm_jax.config import load_config
from sdm_jax.data.synthetic.recipe import FOCAL_LENGTH
from sdm_jax.scr4tch import poses, scene, synthetic
from sdm_jax.scr4tch.draws import Draws
from sdm_jax.scr4tch.learner import Learner
from sdm_jax.scr4tch.loss import Activations, Objective
from sdm_jax.scr4tch.model import cameras_of
from sdm_jax.scr4tch.parts import Parts
from sdm_jax.scr4tch.rasteriser import Rendered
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


def test_explicit_cameras_keep_the_splits_apart(net, monkeypatch):
    def passed_on(self, net, frames, draws, latents, cameras, kept):
        return np.ones((2, 1, 16, 16, 3)) * jax.numpy.sin(cameras[1]).sum()

    monkeypatch.setattr(Objective, "_latent_errors", passed_on)
    fixed, objective = draws(net), dataclasses.replace(OBJECTIVE, augment=lambda key, x: x)
    of_b = jax.grad(lambda x: objective.stage_two(net, x, fixed, 0.5, rendered=False)["latent"])
    seen = np.asarray(jax.jit(of_b)(FRAMES)).reshape(3, 4, 4, 4, 4, 3).any(axis=(0, 2, 4, 5))
    assert np.flatnonzero(seen).tolist() == sorted(fixed.splits[1].tolist())


def test_routing_lets_cameras_learn_from_static_pixels_of_the_undeformed_render_alone(net):
    fixed = draws(net, kept=2)
    latents = jax.jit(net.bootstrap)(FRAMES, 1, fixed.splits)
    lifted = jax.jit(net.gaussian_pass)(FRAMES[::2], latents.cameras[0, ::2])
    decoded = 0.02 * np.random.default_rng(0).standard_normal((3, 7), np.float32)

    def loss(decoded, outputs, static, routed, moving):
        rest = latents, moving, cameras_of(decoded), lifted[0], outputs
        _, terms = OBJECTIVE._gaussians(
            net, Activations(FRAMES, fixed._replace(routed=routed), *rest)
        )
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


def test_each_depth_teaches_where_it_is_trusted(net):
    fixed, rng = draws(net), np.random.default_rng(0)
    outputs, depth = rng.random((2, 16, 16, 12), np.float32), 1 + rng.random((3, 16, 16))

    def loss(params, outputs, depth, distilling, moving):
        clip = Activations(FRAMES, fixed, None, moving, cameras_of(np.zeros((3, 7))), None, outputs)
        views = Rendered(None, jax.numpy.ones(depth.shape), depth, 0)
        clip = clip._replace(cameras=jax.tree.map(jax.numpy.asarray, clip.cameras))
        terms = OBJECTIVE._depths(dataclasses.replace(net, params=params), clip, views)
        return distilling * terms["distillation"] + (1 - distilling) * terms["consistency"]

    gradient = jax.jit(jax.grad(loss, (0, 1, 2)))

    def learns(distilling, moving):
        """Whether the single view's depth does, the contexts', and the rendered one."""
        masks = np.full((3, 16, 16), moving, np.float32)
        found = gradient(net.params, outputs, depth, float(distilling), masks)
        return [any(map(np.any, jax.tree.leaves(x))) for x in found]

    assert learns(distilling=True, moving=0) == [False, True, False]
    assert learns(distilling=False, moving=0) == [True, False, False]
    assert learns(distilling=False, moving=1) == [False, False, True]


def test_with_true_geometry_the_reprojection_teacher_marks_the_mover():
    objective = Learner.of(load_config("scr4tch_quick")).objective
    teach = jax.jit(lambda x, cameras, z: objective._unexplained(x, cameras, np.arange(3), z))
    marked, true = [], []
    for clip in (synthetic.render_clip("test", i, 3, 32) for i in range(8)):
        cameras = (poses.camera(x, FOCAL_LENGTH) for x in clip.camera_to_world)
        cameras = jax.tree.map(lambda *x: np.stack(x), *cameras)
        marked.append(teach(clip.frames / np.float32(255), cameras, clip.depth))
        true.append(clip.mask)
    marked, true = np.array(marked), np.array(true, bool)
    assert marked[true].mean() > 0.5 and marked[~true].mean() < 0.15 and marked[::4].mean() < 0.02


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

    def terms(options=(), **off):
        objective = dataclasses.replace(OBJECTIVE, parts=Parts(**off), **dict(options), **quick)
        return objective.stage_two(net, FRAMES, fixed, np.float32(0.5), rendered=True)

    whole = terms()
    changed = dict(exchange="latent", explicit_cameras="latent", intrinsics="reprojection")
    changed |= dict(context_only="static", deformation="dynamic", mask_gate="dynamic")
    for part, term in (changed | dict(routing="static")).items():
        assert terms(**{part: False})[term] != whole[term], part
    other = terms(dict(mask_teacher="reprojection", noise_backdrop=False))
    assert {x for x in whole if other[x] != whole[x]} == {"mask", "static", "dynamic"}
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
