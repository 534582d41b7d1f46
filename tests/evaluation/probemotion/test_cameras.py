import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

from sdm_jax.errors import UserError
from sdm_jax.evaluation.probemotion import cameras
from sdm_jax.evaluation.probemotion.cameras import motion_between, read_cameras
from sdm_jax.evaluation.probemotion.tasks.static import is_static
from sdm_jax.video.images import list_images, read_image
from tests.downloads import texture

SCENE = texture("scene", 144, 256).astype(np.float32)
NOTHING = np.zeros((1, 1), bool)


def seen(turn=(0, 0, 0), forward=0.0):
    """SCENE as a sphere of radius 1, after a turn in degrees or a step."""
    y, x = np.indices(SCENE.shape)
    rays = np.stack([x - 127.5, y - 71.5, np.full(x.shape, cameras.FOCAL)], -1).reshape(-1, 3)
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    points = Rotation.from_rotvec(turn, degrees=True).apply(rays) + np.array([0, 0, forward])
    pixels = points[:, 1::-1] / points[:, 2:] * cameras.FOCAL + [71.5, 127.5]
    return ndimage.map_coordinates(SCENE, pixels.T, order=1, mode="reflect").reshape(SCENE.shape)


@pytest.mark.parametrize("turn", [(0, 0, 0), (1.5, 0, 0), (0, -2.5, 0), (0, 0, 3)])
def test_a_turn_is_measured(turn):
    step = cameras.estimate(SCENE, 0.8 * seen(turn) + 20, NOTHING)
    assert step.degrees == pytest.approx(np.linalg.norm(turn), abs=0.15) and step.distance < 0.01


@pytest.mark.parametrize("forward", [0.03, 0.07])
def test_a_step_forward_is_measured(forward):
    step = cameras.estimate(SCENE, seen(forward=forward), NOTHING)
    assert step.distance == pytest.approx(forward, rel=0.15) and step.degrees < 0.15


def test_masked_objects_do_not_count():
    objects = np.indices(SCENE.shape)[1] < 190
    later = np.where(objects, seen((3, 0, 0)), SCENE)
    assert is_static(cameras.estimate(SCENE, later, objects))
    assert not is_static(cameras.estimate(SCENE, later, NOTHING))


def test_a_blank_picture_or_a_logo_over_fast_motion_gives_no_estimate():
    assert cameras.estimate(0 * SCENE, 0 * SCENE, NOTHING) is None
    later = seen((0, 12, 0))
    later[:60, :90] = SCENE[:60, :90]
    assert cameras.estimate(SCENE, later, NOTHING) is None


def steps(files, stride):
    greys = [cameras.shrink(read_image(file)) for file in files]
    return [cameras.estimate(*x, NOTHING) for x in zip(greys, greys[stride:], strict=False)]


def test_turns_of_a_real_camera(samples):
    folder = samples / "posed/tum_fr1_rpy"
    files, truth = list_images(folder / "rgb")[:100], np.loadtxt(folder / "groundtruth.txt")
    turns = Rotation.from_quat(
        [truth[abs(truth[:, 0] - float(x.stem)).argmin(), 4:] for x in files]
    )
    pairs = list(
        zip(np.degrees((turns[:-1].inv() * turns[1:]).magnitude()), steps(files, 1), strict=True)
    )
    assert np.median([abs(step.degrees - true) for true, step in pairs if step]) < 0.4
    assert np.mean([is_static(step) == (true < 2) for true, step in pairs]) > 0.95
    assert {is_static(step) for true, step in pairs if true < 1} == {True}
    assert {is_static(step) for true, step in pairs if true > 2.5} == {False}


def test_a_real_car_that_drives_straight_is_not_static(samples):
    assert not any(map(is_static, steps(list_images(samples / "posed/kitti_1/image_l")[::5], 1)))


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
