import types

import jax
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from sdm_jax.config import load_config
from sdm_jax.scr4tch import geometry
from sdm_jax.scr4tch.rasteriser import Gaussians
from sdm_jax.scr4tch.reconstruction import windows
from sdm_jax.scr4tch.scene import Scene

RNG = np.random.default_rng(0)
PATH = geometry.compose(Rotation.random(8, RNG).as_matrix(), RNG.normal(size=(8, 3)))
PATH = np.linalg.inv(PATH[0]) @ PATH
POINT, TURN = np.array([1.0, 2, 3]), Rotation.from_rotvec([0.3, 0.2, 0.1])


def perfect(numbers):
    """The true scene of these frames, in the middle one's axes and at a scale of its own."""
    scale, inverse = 1 + numbers[0], np.linalg.inv(PATH[numbers[len(numbers) // 2]])
    own = inverse @ PATH[numbers]
    own[:, :3, 3] *= scale
    cameras = jax.tree.map(lambda *x: np.stack(x), *(geometry.camera_of(x, 1) for x in own))
    turn = (Rotation.from_matrix(inverse[:3, :3]) * TURN).as_quat(scalar_first=True)
    one = scale * (inverse @ [*POINT, 1])[:3], np.full(3, scale), turn, np.ones(()), np.ones(3)
    gaussians = Gaussians._make(np.array([[x]] * len(numbers)) for x in one)
    depth = scale * (2.0 + numbers[[0, -1], None, None])
    return Scene(cameras, None, depth, gaussians, None, None)


@pytest.mark.parametrize("length", [2, 7, 8])
def test_windows_of_any_scale_join_into_the_true_world(length):
    model = types.SimpleNamespace(config=load_config("scr4tch_smoke"), infer=perfect)
    path, _ = windows.trajectory(model, np.arange(length))
    np.testing.assert_allclose(path, PATH[:length], atol=1e-5)
    for window in windows.join(model, np.arange(length)):
        means, scales, quaternions, *_ = window.gaussians(1)
        np.testing.assert_allclose([*means, *scales], [POINT, np.ones(3)], atol=1e-5)
        assert Rotation.from_quat(quaternions[0], scalar_first=True).approx_equal(TURN, 1e-5)
