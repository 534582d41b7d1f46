import jax
import numpy as np

from sdm_jax.scr4tch.cues import flow_cues


def test_block_matching_finds_a_shift():
    image = np.random.default_rng(0).random((32, 32, 3), np.float32)
    frames = np.array([np.roll(image, (2, -3), axis=(0, 1)), image])
    of_patch, _ = jax.jit(flow_cues, static_argnums=2)(frames, 1, 8)
    expected = np.broadcast_to([[[-2, 3]], [[0, 0]]], (2, 16, 2))
    np.testing.assert_allclose(of_patch[..., :2], expected, atol=1e-3)
