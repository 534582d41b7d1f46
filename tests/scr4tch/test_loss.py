import dataclasses
import functools
import pkgutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from scipy.special import logit

from sdm_jax.config import load_config
from sdm_jax.scenes.synthetic.recipe import FOCAL_LENGTH
from sdm_jax.scr4tch import scene, synthetic, warping
from sdm_jax.scr4tch.loss import Draws, Learner
from sdm_jax.scr4tch.model import FOCAL
from sdm_jax.scr4tch.parts import Parts
from sdm_jax.scr4tch.rasteriser import Rendered
from tests.scr4tch.small import FRAMES, draws, network

OBJECTIVE = Learner.of(load_config("scr4tch_smoke")).objective


@pytest.fixture(scope="module")
def net():
    return network()


@pytest.fixture(scope="module")
def fixed(net):
    return draws(net)


@pytest.fixture(scope="module")
def latents(net, fixed):
    return jax.jit(net.bootstrap)(FRAMES, 1, fixed.splits)


class Scripted:
    """A network in which the test writes some of the passes. The latent render is blank."""

    def __init__(self, net, **passes):
        self.net = net
        vars(self).update(passes)

    def __getattr__(self, name):
        return getattr(self.net, name)

    def latent_render(self, contexts, tokens, motion, kept, wanted):
        return jnp.zeros((1, len(wanted), 3 * self.model.patch_size**2))


def giving(value):
    return lambda *_: value


def objective_with(base=OBJECTIVE, **changes):
    return dataclasses.replace(base, augment=lambda key, frames: frames, **changes)


def with_mask(latents, moving):
    """Every pixel's mask is exactly `moving`, which is 0 or 1."""
    return latents._replace(mask_logits=jnp.full((3, 16, 16), 1e4 * (2 * moving - 1)))


def drawing(depth):
    """A rasteriser that covers every view, at this depth."""
    return giving(Rendered(jnp.zeros((*depth.shape, 3)), jnp.ones(depth.shape), depth, 0.0))


def test_each_split_is_rendered_with_the_others_camera(net, fixed, latents):
    """A change to the target's pixels in split A reaches the gradient of B's cameras alone."""

    def loss(cameras, frames):
        bootstrap = giving(latents._replace(cameras=cameras))
        scripted = Scripted(net, bootstrap=bootstrap, latent_render=net.latent_render)
        return objective_with().stage_one(scripted, frames, fixed)

    in_a = np.isin(np.arange(16), fixed.splits[0]).reshape(4, 4).repeat(4, 0).repeat(4, 1)
    changed = FRAMES.copy()
    changed[1, in_a] += 1
    gradient = jax.jit(jax.grad(loss))
    of_a, of_b = gradient(latents.cameras, changed) - gradient(latents.cameras, FRAMES)
    assert of_b.all() and not of_a.any()


def test_explicit_cameras_keep_the_splits_apart(net, fixed):
    def only_a(contexts, tokens, motion, kept, wanted):
        """Draws split A from the camera tokens that it is given, and leaves B blank."""
        return jnp.full((1, 8, 48), (wanted == fixed.splits[0]).all() * jnp.sin(tokens).sum())

    def loss(observed):
        scripted = Scripted(
            net,
            bootstrap=lambda frames, *rest: net.bootstrap(observed, *rest),
            time_tokens=giving(np.zeros((3, 16), np.float32)),
            latent_render=only_a,
        )
        objective = objective_with(parts=Parts(reprojection=False))
        return objective.stage_two(scripted, FRAMES, fixed, 0.5, rendered=False)["latent"]

    seen = np.asarray(jax.jit(jax.grad(loss))(FRAMES)).reshape(3, 4, 4, 4, 4, 3)
    assert np.flatnonzero(seen.any(axis=(0, 2, 4, 5))).tolist() == sorted(fixed.splits[1].tolist())


def test_routing_lets_cameras_learn_from_static_pixels_of_the_undeformed_render_alone(
    net, fixed, latents
):
    features, outputs = jax.jit(net.gaussian_pass)(FRAMES[::2], latents.cameras[0, ::2])
    decoded = 0.02 * np.random.default_rng(0).standard_normal((3, 7), np.float32)
    objective = objective_with(parts=Parts(reprojection=False, consistency=False))

    def loss(decoded, outputs, static, routed, moving):
        scripted = Scripted(
            net,
            bootstrap=giving(with_mask(latents, moving)),
            decode_cameras=giving(decoded),
            gaussian_pass=giving((features, outputs)),
        )
        drawn = fixed._replace(kept=np.array(2), routed=routed)
        terms = objective.stage_two(scripted, FRAMES, drawn, 0.5, rendered=True)
        return static * terms["static"] + (1 - static) * terms["dynamic"]

    gradient = jax.jit(jax.grad(loss, (0, 1)))

    def learns(static, routed, moving):
        """Whether each view's camera does, and whether the Gaussians do."""
        cameras, gaussians = gradient(decoded, outputs, float(static), routed, moving)
        return *cameras.any(axis=-1).tolist(), bool(gaussians.any())

    assert learns(static=True, routed=True, moving=0) == (True, True, True, True)
    assert learns(static=True, routed=True, moving=1) == (False, False, False, False)
    assert learns(static=True, routed=False, moving=1) == (False, False, False, True)
    assert learns(static=False, routed=True, moving=0) == (False, False, False, True)


def test_each_depth_teaches_where_it_is_trusted(net, fixed, latents):
    rng = np.random.default_rng(0)
    outputs, depth = rng.random((2, 16, 16, 12), np.float32), 1 + rng.random((16, 16))

    def loss(params, outputs, depth, distilling, moving):
        def gaussian_pass(frames, cameras, cues=None):
            if len(frames) == 1:
                return dataclasses.replace(net, params=params).gaussian_pass(frames, cameras)
            return None, outputs

        scripted = Scripted(
            net,
            bootstrap=giving(with_mask(latents, moving)),
            decode_cameras=giving(jnp.zeros((3, 7))),
            gaussian_pass=gaussian_pass,
        )
        parts = Parts(reprojection=False, deformation=False)
        objective = objective_with(parts=parts, rasterise=drawing(depth))
        terms = objective.stage_two(scripted, FRAMES, fixed, 0.5, rendered=True)
        return distilling * terms["distillation"] + (1 - distilling) * terms["consistency"]

    gradient = jax.jit(jax.grad(loss, (0, 1, 2)))

    def learns(distilling, moving):
        """Whether the single view's depth does, the contexts', and the rendered one."""
        found = jax.device_get(gradient(net.params, outputs, depth, float(distilling), moving))
        return [any(map(np.any, jax.tree.leaves(x))) for x in found]

    assert learns(distilling=True, moving=0) == [False, True, False]
    assert learns(distilling=False, moving=0) == [True, False, False]
    assert learns(distilling=False, moving=1) == [False, False, True]


def test_with_true_geometry_the_reprojection_teacher_marks_the_mover(net, fixed, latents):
    """A pixel is marked if the mask loss would fall with a higher logit there."""
    quick = Learner.of(load_config("scr4tch_quick")).objective
    parts = Parts(reprojection=False, deformation=False, consistency=False)
    model = net.model.clone(image_size=32, patch_size=8)

    @jax.jit
    @jax.grad
    def gradient(logits, frames, decoded, outputs, depth):
        scripted = Scripted(
            net,
            model=model,
            bootstrap=giving(latents._replace(mask_logits=logits)),
            decode_cameras=giving(decoded),
            gaussian_pass=giving((None, outputs)),
        )
        objective = objective_with(quick, parts=parts, rasterise=drawing(depth))
        return objective.stage_two(scripted, frames, fixed, 0.5, rendered=True)["mask"]

    marked, true = [], []
    for clip in (synthetic.render_clip("test", i, 3, 32) for i in range(8)):
        rotations = Rotation.from_matrix(clip.camera_to_world[:, :3, :3]).as_rotvec()
        zoom = np.full(3, np.log(FOCAL_LENGTH / FOCAL))
        decoded = np.column_stack([rotations, clip.camera_to_world[:, :3, 3], zoom])
        outputs = logit((1 / clip.depth[::2] - 0.01) / 0.99)[..., None].repeat(12, axis=-1)
        np.testing.assert_allclose(scene.depth_of(outputs), clip.depth[::2], rtol=1e-4)
        frames = clip.frames / np.float32(255)
        marked.append(gradient(np.zeros((3, 32, 32)), frames, decoded, outputs, clip.depth[1]) < 0)
        true.append(clip.mask)
    marked, true = np.array(marked), np.array(true, bool)
    assert marked[true].mean() > 0.5 and marked[~true].mean() < 0.15 and marked[::4].mean() < 0.02


def test_the_gaussian_pass_sends_no_gradient_to_cameras(net):
    def total(cameras):
        return scene.lift(net, Parts(), FRAMES, cameras)[1].sum()

    at = jax.jit(jax.value_and_grad(total))
    (first, gradient), (second, _) = (at(np.eye(3, 16, i, np.float32)) for i in (0, 1))
    assert first != second and not gradient.any()


def compiled_for_its_views(function):
    """Compiles a function once for each value of its NumPy indices and its numbers."""

    @functools.partial(jax.jit, static_argnums=0)
    def compiled(fixed, arrays):
        given = {i: np.array(x) if isinstance(x, tuple) else x for i, x in fixed} | arrays
        return function(*(given[i] for i in sorted(given)))

    def call(*arguments):
        fixed, arrays = [], {}
        for i, x in enumerate(arguments):
            if isinstance(x, int) or np.ndim(x[0]) == 0:
                fixed.append((i, x if isinstance(x, int) else tuple(x)))
            else:
                arrays[i] = x
        return compiled(tuple(fixed), arrays)

    return call


def test_each_switch_changes_or_removes_its_term(net, monkeypatch):
    """Each pass is compiled once and whole, and not for each switch or operation by operation."""
    passes = {}

    def compiled(self, name):
        return passes.setdefault(name, jax.jit(original(self, name)))

    original, fixed = type(net).__getattr__, draws(net, kept=2, routed=True)
    monkeypatch.setattr(type(net), "__getattr__", compiled)
    for name in ("reprojection_loss", "reprojection_error"):
        monkeypatch.setattr(warping, name, compiled_for_its_views(getattr(warping, name)))
    for name in ("scene.place", "warping.smoothness_loss", "loss.cameras_of", "loss._local_mean"):
        path = f"sdm_jax.scr4tch.{name}"
        monkeypatch.setattr(path, jax.jit(pkgutil.resolve_name(path)))
    quick = dict(rasterise=jax.jit(OBJECTIVE.rasterise), augment=lambda key, frames: frames)

    def terms(options=(), **off):
        objective = dataclasses.replace(OBJECTIVE, parts=Parts(**off), **dict(options), **quick)
        return objective.stage_two(net, FRAMES, fixed, np.float32(0.5), rendered=True)

    whole = terms()
    changed = dict(exchange="latent", explicit_cameras="latent", intrinsics="reprojection")
    changed |= dict(context_only="static", deformation="dynamic", mask_gate="dynamic")
    for part, term in (changed | dict(routing="static")).items():
        without = terms(**{part: False})
        assert without[term] != whole[term], part
        assert part != "mask_gate" or without["motion"] != whole["motion"]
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
