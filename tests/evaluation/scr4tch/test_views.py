import jax
import numpy as np

from sdm_jax.config import load_config
from sdm_jax.evaluation.scr4tch import views
from sdm_jax.scenes.synthetic.recipe import FOCAL_LENGTH
from sdm_jax.scr4tch import geometry, scene, synthetic
from sdm_jax.scr4tch.trained import Trained


def test_true_geometry_at_another_scale_beats_both_baselines_without_the_target(monkeypatch):
    clip, given = synthetic.render_clip("test", 4, 5, 32), []
    frames, true = clip.frames[::2], clip.camera_to_world[::2]

    def infer(self, contexts):
        given.append(contexts)
        own = np.linalg.inv(true[0]) @ true[::2]
        own[:, :3, 3] /= 2
        cameras = jax.tree.map(
            lambda *x: np.stack(x), *(geometry.camera_of(x, FOCAL_LENGTH) for x in own)
        )
        nearness = (2 / clip.depth[::4] - 0.01) / 0.99
        outputs = np.log(nearness / (1 - nearness))[..., None] * np.eye(12)[0]
        placed = jax.jit(scene.place)(outputs, contexts / 255, cameras)
        gaussians = jax.tree.map(lambda x: np.stack([x, x]), placed)
        return scene.Scene(
            cameras, clip.mask, None, gaussians, scene.backdrop(contexts / 255), None
        )

    monkeypatch.setattr(Trained, "infer", infer)
    tables = views.measure(Trained(load_config("scr4tch_quick"), 0, {}), [(frames, true)])
    psnr, ssim = views.result("one clip", tables).scores
    np.testing.assert_array_equal(given, [frames[::2]])
    assert psnr.value > 1 + max(psnr.baselines.values()) and ssim.value > max(
        ssim.baselines.values()
    )
