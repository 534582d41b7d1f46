import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from sdm_jax.scenes.targets import camera_motion
from sdm_jax.sdm import run_readouts
from sdm_jax.sdm.readout import own_motion
from tests.models import probed


def pose(rotation, position):
    return np.block([[rotation.as_matrix(), np.c_[position]], [np.eye(4)[3]]])


def test_the_cameras_own_motion_is_the_inverse_of_the_target():
    rng = np.random.default_rng(0)
    for _ in range(20):
        angles, step = rng.uniform(-60, 60, 3), rng.normal(size=3)
        earlier = pose(Rotation.random(rng=rng), rng.normal(size=3))
        later = earlier @ pose(Rotation.from_euler("YXZ", angles, degrees=True), step)
        found = own_motion(camera_motion(earlier, later)[None])
        np.testing.assert_allclose(found, [[*step, *angles]], atol=1e-9)


@pytest.mark.parametrize(
    ("column", "axis", "towards"),
    [("yaw_right", 2, (1, 0, 0)), ("pitch_up", 2, (0, -1, 0)), ("roll_clockwise", 0, (0, 1, 0))],
)
def test_each_turn_is_named_for_its_direction(column, axis, towards):
    """The camera's own `axis` tips `towards` a side of its picture: x is right and y is down."""
    tip = Rotation.from_rotvec(np.radians(5) * np.cross(np.eye(3)[axis], towards))
    target = camera_motion(np.eye(4), pose(tip, np.zeros(3)))
    (probe,) = run_readouts.choose([probed("dl3dv", np.eye(7, 6), np.eye(6))]).values()
    found = dict(zip((x["name"] for x in probe.about["columns"]), *probe([target]), strict=True))
    assert found == pytest.approx(dict.fromkeys(found, 0) | {f"camera_{column}_deg": 5})


def test_real_data_is_preferred_and_world_axes_are_not_called_right_and_down():
    cameras = [probed(task, np.eye(7, 6), np.eye(6)) for task in ("synthetic_camera", "dl3dv")]
    chosen = run_readouts.choose(
        [*cameras, probed("kubric_object", np.eye(4, 3), np.eye(3), "world")]
    )
    assert chosen["camera"].about["task"] == "dl3dv"
    assert chosen["object"].about["columns"][0]["name"] == "object_x"
