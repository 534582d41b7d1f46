import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from sdm_jax.errors import UserError
from sdm_jax.evaluation.probemotion.cameras import motion_between, read_cameras


def test_cameras_are_world_to_camera(tmp_path):
    poses = np.tile(np.eye(4), (2, 1, 1))
    poses[:, :3, :3] = Rotation.from_euler("y", [[40], [43]], degrees=True).as_matrix()
    poses[:, :3, 3] = [[5, 0, 0], [5, 0.02, 0]]
    np.savez(tmp_path / "a.npz", extrinsic=np.linalg.inv(poses)[None, :, :3], frames=[0, 12])
    cameras = read_cameras(tmp_path / "a.npz")
    assert motion_between(cameras[0], cameras[12]) == pytest.approx((3, 0.02))


@pytest.mark.parametrize(
    ("arrays", "said"),
    [
        (dict(extrinsic=np.eye(4)[None, :3]), "frames is not a file"),
        (dict(extrinsic=np.eye(4)[None], frames=[0]), r"extrinsic is \[1, 4, 4\]"),
        (dict(extrinsic=np.zeros((1, 3, 4)), frames=[0]), "no pose"),
        (dict(extrinsic=np.array([{}]), frames=[0]), "Object arrays"),
    ],
)
def test_other_files_are_refused(tmp_path, arrays, said):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UserError, match=f"a.npz: .*{said}.*Save `extrinsic`"):
        read_cameras(tmp_path / "a.npz")
