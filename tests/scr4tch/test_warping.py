import jax
import numpy as np

from sdm_jax.scenes.synthetic.recipe import FOCAL_LENGTH
from sdm_jax.scr4tch import poses, synthetic, warping


def test_the_ray_casters_true_geometry_explains_all_but_the_mover():
    clip = synthetic.render_clip("test", 1, 3, 48)
    frames, sources = clip.frames / np.float32(255), np.arange(3)

    @jax.jit
    def loss(cameras, moving):
        cameras = jax.tree.map(lambda *x: jax.numpy.stack(x), *cameras)
        return warping.reprojection_loss(frames, moving, cameras, sources, clip.depth, 2)

    cameras = [poses.camera(x, FOCAL_LENGTH) for x in clip.camera_to_world]
    true = loss(cameras, clip.mask.astype(np.float32))
    assert true < 0.8 * loss(cameras, np.zeros(clip.mask.shape, np.float32))
    assert true < 0.3 * loss(cameras[::-1], clip.mask.astype(np.float32))
