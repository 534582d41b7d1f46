import numpy as np
import pytest
from scipy import ndimage

from sdm_jax.config import load_config
from sdm_jax.evaluation.probemotion.tasks import rendered
from sdm_jax.scenes import targets
from sdm_jax.scenes.synthetic.raycast import render_clip

SIZE = 96


def rotation(yaw, pitch, roll):
    (cy, cp, cr), (sy, sp, sr) = np.cos([yaw, pitch, roll]), np.sin([yaw, pitch, roll])
    about_y = np.array([[cy, 0, sy], [0, 1, 0], [-sy, 0, cy]])
    about_x = np.array([[1, 0, 0], [0, cp, -sp], [0, sp, cp]])
    return about_y @ about_x @ np.array([[cr, -sr, 0], [sr, cr, 0], [0, 0, 1]])


def test_the_angles_are_yaw_then_pitch_then_roll():
    motion = np.eye(4)
    motion[:3] = np.c_[rotation(0.3, -0.2, 0.5), [1, 2, 3]]
    later = render_clip("test", 0, 3, SIZE, 2.0).camera_to_world[0]
    np.testing.assert_allclose(
        targets.camera_motion(later @ motion, later), [1, 2, 3, 0.3, -0.2, 0.5]
    )


def test_a_step_to_the_right_moves_the_scene_left():
    later = np.eye(4)
    later[0, 3] = 1
    np.testing.assert_allclose(targets.camera_motion(np.eye(4), later), [-1, 0, 0, 0, 0, 0])


@pytest.mark.parametrize("index", range(6))
def test_the_tasks_targets_carry_rendered_depth_onto_the_next_frame(index):
    config = load_config("smoke", {"probe.synthetic.frames": 3})
    tasks = [rendered.synthetic(config, moving) for moving in ("camera", "object")]
    camera, moved = (task.problems[0].test[index].target for task in tasks)
    clip = render_clip("test", index, 3, SIZE, 2.0)
    v, u = np.indices((SIZE, SIZE)) + 0.5
    points = np.stack([u, v, np.ones_like(u)], -1) @ np.linalg.inv(clip.intrinsics).T
    points *= clip.depth[1][..., None]

    def depth_error(where, camera, moved):
        seen = (points[where] @ rotation(*camera[3:]).T + camera[:3] + moved) @ clip.intrinsics.T
        place = (seen[:, 1::-1] / seen[:, 2:] - 0.5).T
        found = ndimage.map_coordinates(clip.depth[2], place, order=1, cval=np.nan)
        return np.nanmedian(np.abs(found - seen[:, 2]))

    body = ndimage.binary_erosion(clip.mask[1], iterations=2)
    assert depth_error(~clip.mask[1], camera, 0) < 0.005 < depth_error(~clip.mask[1], -camera, 0)
    assert depth_error(body, camera, moved) < 0.02 < depth_error(body, camera, -moved)
