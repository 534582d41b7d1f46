import jax
import numpy as np

from sdm_jax.scenes.synthetic.recipe import FOCAL_LENGTH
from sdm_jax.scr4tch import geometry, synthetic, warping


def test_the_ray_casters_true_geometry_explains_all_but_the_mover():
    clip = synthetic.render_clip("test", 1, 3, 48)
    frames, sources = clip.frames / np.float32(255), np.arange(3)

    @jax.jit
    def loss(cameras, moving):
        cameras = jax.tree.map(lambda *x: jax.numpy.stack(x), *cameras)
        return warping.reprojection_loss(frames, moving, cameras, sources, clip.depth, 2)

    cameras = [geometry.camera_of(x, FOCAL_LENGTH) for x in clip.camera_to_world]
    true = loss(cameras, clip.mask.astype(np.float32))
    assert true < 0.8 * loss(cameras, np.zeros(clip.mask.shape, np.float32))
    assert true < 0.3 * loss(cameras[::-1], clip.mask.astype(np.float32))


def test_the_true_moves_explain_the_mover_too():
    clip = synthetic.render_clip("test", 0, 3, 32, simple=True)
    frames, sources = clip.frames / np.float32(255), np.array([0, 2])
    cameras = [geometry.camera_of(x, FOCAL_LENGTH) for x in clip.camera_to_world]
    cameras, depth = jax.tree.map(lambda *x: np.stack(x), *cameras), clip.depth[sources]
    path = clip.object_positions @ clip.camera_to_world[0, :3, :3]  # The cameras do not turn.
    moves = (path[:, None] - path[sources])[:, :, None, None] * (clip.mask[sources] / depth)[
        ..., None
    ]

    @jax.jit
    def loss(moves):
        return warping.reprojection_loss(
            frames, 0 * frames[..., 0], cameras, sources, depth, 2, moves
        )

    # The shadow, and the ground that the mover hides, stay unexplained.
    assert loss(moves) < 0.8 * loss(0 * moves) and loss(0 * moves) < loss(-moves)
