import functools

import jax
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from sdm_jax.scr4tch import rasteriser
from sdm_jax.scr4tch.geometry import Camera
from sdm_jax.scr4tch.rasteriser import Gaussians, Rasteriser

HEIGHT, WIDTH, COUNT = 13, 18, 60


def random_scene(seed):
    """Some Gaussians are behind the camera, off the image, larger than it, faint or opaque."""
    rng = np.random.default_rng(seed)
    gaussians = Gaussians(
        means=rng.uniform([-1.5, -1, -0.5], [1.5, 1, 4], (COUNT, 3)),
        scales=np.exp(rng.uniform(-4, -0.5, (COUNT, 3))),
        quaternions=Rotation.random(COUNT, rng).as_quat(scalar_first=True),
        opacities=rng.uniform(0, 1.3, COUNT).clip(0.002, 1),
        colours=rng.random((COUNT, 3)),
    )
    turn = Rotation.from_rotvec(0.1 * rng.normal(size=3)).as_quat(scalar_first=True)
    return gaussians, Camera(turn, 0.1 * rng.normal(size=3), np.array(rng.uniform(0.7, 1.3)))


def all_pairs(gaussians, camera):
    """Colour, alpha and depth [H, W, 5] in float64, one Gaussian at a time, with matrices."""
    to_camera = Rotation.from_quat(camera.quaternion, scalar_first=True).as_matrix().T
    turns = to_camera @ Rotation.from_quat(gaussians.quaternions, scalar_first=True).as_matrix()
    points, f = (gaussians.means - camera.centre) @ to_camera.T, camera.focal * WIDTH
    pixels, sides = np.mgrid[:WIDTH, :HEIGHT].T + 0.5, np.array([WIDTH, HEIGHT])
    total, left = np.zeros((HEIGHT, WIDTH, 5)), np.ones((HEIGHT, WIDTH))
    for i in np.argsort(points[:, 2]):
        xy, z = points[i, :2], points[i, 2]
        if z > 0.01:
            clamped = np.clip(xy / z, -0.65 * sides / f, 0.65 * sides / f)
            spread = f / z * np.column_stack([np.eye(2), -clamped]) @ turns[i] * gaussians.scales[i]
            d = pixels - f * xy / z - sides / 2
            squared = (d @ np.linalg.inv(spread @ spread.T + 0.3 * np.eye(2)) * d).sum(axis=-1)
            alpha = np.minimum(gaussians.opacities[i] * np.exp(-squared / 2), 0.999)
            alpha[alpha < 1 / 255] = 0
            weight = np.where(left * (1 - alpha) > 1e-4, left * alpha, 0)
            total += weight[..., None] * [*gaussians.colours[i], 1, z]
            left *= 1 - alpha
    total[..., 4] /= np.maximum(total[..., 3], 1e-10)
    return total


def stacked(view):
    return jax.numpy.dstack([view.colour, view.alpha, view.depth])


@pytest.mark.parametrize("kind", ["tiled", "as if large", "dense"])
def test_it_equals_a_renderer_of_all_pairs(kind, monkeypatch):
    render = Rasteriser(HEIGHT, WIDTH, tile=4, capacity=COUNT)
    if kind == "as if large":
        monkeypatch.setattr(rasteriser, "CHUNK", 4 * 25 * COUNT)
        monkeypatch.setattr(rasteriser, "KEYS", 0)
        render = Rasteriser(HEIGHT, WIDTH, tile=5, capacity=COUNT + 1)
    elif kind == "dense":
        render = functools.partial(rasteriser.render_densely, height=HEIGHT, width=WIDTH)
    render = jax.jit(render)
    for scene in map(random_scene, range(10)):
        view = render(*scene)
        assert view.overflow == 0
        np.testing.assert_allclose(stacked(view), all_pairs(*scene), atol=1e-5, rtol=0)


def test_gradients_match_finite_differences():
    rng, render = np.random.default_rng(0), Rasteriser(HEIGHT, WIDTH, 4, COUNT)
    weights = rng.normal(size=(HEIGHT, WIDTH, 5))
    gradient = jax.jit(jax.grad(lambda scene: (weights * stacked(render(*scene))).sum()))
    for scene in map(random_scene, range(3)):
        leaves, tree = jax.tree.flatten(scene)
        for i, found in enumerate(jax.tree.leaves(gradient(scene))):
            way = rng.normal(size=leaves[i].shape)
            if way.shape[-1:] == (4,):  # A quaternion keeps its length.
                way -= leaves[i] * (way * leaves[i]).sum(axis=-1, keepdims=True)
            ahead, behind = (
                all_pairs(*tree.unflatten([*leaves[:i], leaves[i] + x * way, *leaves[i + 1 :]]))
                for x in (1e-8, -1e-8)
            )
            expected = (weights * (ahead - behind)).sum() / 2e-8
            assert abs(expected) > 0.01
            assert (found * way).sum() == pytest.approx(expected, rel=1e-3)


def test_a_flat_wall_is_drawn_in_the_gaussians_own_order():
    gaussians, _ = random_scene(0)
    camera = Camera(np.array([1.0, 0, 0, 0]), np.zeros(3), np.array(1.0))

    def wall(depth):
        return gaussians._replace(means=np.column_stack([gaussians.means[:, :2], depth])), camera

    found = stacked(jax.jit(Rasteriser(HEIGHT, WIDTH, 4, COUNT))(*wall(np.full(COUNT, 2.0))))
    receding = 2 + 1e-12 * np.arange(COUNT)
    np.testing.assert_allclose(found, all_pairs(*wall(receding)), atol=1e-5, rtol=0)
    assert np.abs(found - all_pairs(*wall(receding[::-1]))).max() > 0.1


def test_a_full_tile_keeps_the_strongest_and_counts_the_rest():
    opacities = np.array([0.01, 0.9, 0.01, 0.8, 0.01])
    means = np.column_stack([np.zeros((5, 2)), np.arange(1, 6)])
    turns = np.tile([1.0, 0, 0, 0], (5, 1))
    gaussians = Gaussians(means, np.full((5, 3), 0.3), turns, opacities, np.eye(5, 3))
    camera = Camera(turns[0], np.zeros(3), np.array(1.0))
    view = jax.jit(Rasteriser(4, 4, tile=4, capacity=3))(gaussians, camera)
    assert view.overflow == 2 and view.colour[1, 1, 1] > 0.5 and view.alpha[1, 1] > 0.7


def test_a_render_is_exact_or_reports_overflow():
    render, exact = jax.jit(Rasteriser(HEIGHT, WIDTH, tile=4, capacity=16)), []
    for gaussians, camera in map(random_scene, range(20)):
        scene = gaussians._replace(scales=gaussians.scales * (len(exact) + 1) / 10), camera
        view = render(*scene)
        exact.append(np.allclose(stacked(view), all_pairs(*scene), atol=1e-5))
        assert exact[-1] or view.overflow > 0
    assert any(exact) and not all(exact)
