import itertools
import json

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from sdm_jax.data.sources.dl3dv import from_config
from sdm_jax.data.sources.source import Notes
from sdm_jax.evaluation.probemotion.tasks import dl3dv
from sdm_jax.scenes.targets import camera_motion
from sdm_jax.video.images import list_images, read_image
from tests.downloads import configured, note, scene_name, write, write_dl3dv, write_poses


@pytest.mark.parametrize("units", ["scene", "raw"])
def test_targets_belong_to_the_frames_that_the_source_gives(tmp_path, units):
    config = configured(dl3dv=write_dl3dv(tmp_path))
    config.probe.dl3dv_units = units
    task = dl3dv.task(config)
    videos = {video.name: video for video in task.sources[0].videos()}
    speeds = {scene_name(i): i + 1 for i in range(10)}
    for held_out, split in enumerate(task.problems[0][1:3]):
        assert split
        for _, name, last, target, _ in split:
            shown = [int(frame[-1, -1, 0]) for frame in videos[name].frames(2.0, 8)]
            scale = speeds[name] if units == "raw" else 1 / np.std(np.arange(1, 21) ** 2)
            right = scale * (shown[last] ** 2 - shown[last - 1] ** 2)
            np.testing.assert_allclose(target, [-right, 0, 0, 0, 0, 0], atol=1e-9)
            assert last >= 6 and videos[name].held_out == held_out


def test_missing_poses_and_images_cost_their_windows_and_are_named(tmp_path):
    folder = write_dl3dv(tmp_path, 1) / "1K" / scene_name(0)
    frames = json.loads((folder / "transforms.json").read_text())["frames"][::-1]
    frames[18]["transform_matrix"][0][3] = float("nan")
    write(folder / "transforms.json", dict(frames=frames[:14] + frames[15:]))
    for n in (2, 3, 4):
        (folder / f"images_8/frame_{n:05d}.png").unlink()
    (scene,), notes = from_config(configured(dl3dv=tmp_path)).scenes, Notes("DL3DV")
    assert list(dl3dv.scene_targets(scene, 2.0, "raw", notes)) == [5, 6]
    assert "frame_00015.png" in note(
        notes.lines(), "without a valid pose, which give no target (2)"
    )
    assert note(notes.lines(), "lack some of the images")


def seven_scenes(folder):
    return list_images(folder), [np.loadtxt(x) for x in sorted(folder.glob("*.pose.txt"))]


def kitti_1(folder):
    poses = np.loadtxt(folder / "poses.txt").reshape(-1, 3, 4)
    return list_images(folder / "image_l"), [np.vstack([x, [0, 0, 0, 1]]) for x in poses]


def tum_fr1_rpy(folder):
    files, truth = list_images(folder / "rgb"), np.loadtxt(folder / "groundtruth.txt")
    rows = np.array([truth[abs(truth[:, 0] - float(x.stem)).argmin()] for x in files])
    poses = np.tile(np.eye(4), (len(rows), 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = Rotation.from_quat(rows[:, 4:]).as_matrix(), rows[:, 1:4]
    return files, poses


def as_scene(load, samples, root):
    """Real images and poses, under DL3DV's names and in its axes."""
    files, poses = load(samples / "posed" / load.__name__)
    write_poses(root, dict(enumerate(poses)))
    (root / "images_8").mkdir()
    for n, file in enumerate(files):
        (root / f"images_8/frame_{n:05d}.jpg").symlink_to(file)
    return root


def targets_and_pairs(root, rate=2):
    """Targets [T, 6], and their pairs of frames in grey, [T, 2, 64, 64]."""
    source = from_config(configured(dl3dv=root, dl3dv_fps=rate))
    targets = dl3dv.scene_targets(source.scenes[0], 2.0, "raw", Notes("DL3DV"))
    frames = np.mean(list(source.videos()[0].frames(2.0, 64)), axis=-1)
    return np.array(list(targets.values())), np.array([frames[t - 1 : t + 1] for t in targets])


def shift(earlier, later):
    """How far the picture moves right and down, by phase correlation."""
    taper = np.outer(*map(np.hanning, earlier.shape))
    before, after = (np.fft.fft2((x - x.mean()) * taper) for x in (earlier, later))
    cross = after * before.conj()
    peak = np.fft.fftshift(np.fft.ifft2(cross / np.sqrt(abs(cross))).real).argmax()
    return (np.array(np.unravel_index(peak, earlier.shape)) - np.array(earlier.shape) // 2)[::-1]


def agreement(target, seen):
    """How often the signs agree, over the half of the pairs where the target is largest."""
    large = abs(target) > np.median(abs(target))
    return np.mean(np.sign(target[large]) == np.sign(seen[large]))


@pytest.mark.parametrize("load", [tum_fr1_rpy, seven_scenes])
def test_yaw_and_pitch_follow_the_real_picture(samples, tmp_path, load):
    targets, pairs = targets_and_pairs(as_scene(load, samples, tmp_path))
    right, down = np.transpose([shift(*pair) for pair in pairs])
    assert agreement(targets[:, 3], right) > 0.8 and agreement(targets[:, 4], -down) > 0.8


def test_roll_follows_the_real_picture(samples, tmp_path):
    targets, pairs = targets_and_pairs(as_scene(tum_fr1_rpy, samples, tmp_path))
    clockwise = np.array([shift(*x[..., 32:])[1] - shift(*x[..., :32])[1] for x in pairs])
    rolling = abs(targets[:, 5]) > np.radians(4)
    assert np.mean(np.sign(targets[rolling, 5]) == np.sign(clockwise[rolling])) > 0.8


def test_the_scene_comes_towards_a_real_car(samples, tmp_path):
    targets, _ = targets_and_pairs(as_scene(kitti_1, samples, tmp_path), rate=10)
    np.testing.assert_allclose(targets[:, :3] - [0, 0, -6], 0, atol=0.6)  # 60 m in 5 s


def test_a_real_transforms_file_predicts_how_the_picture_moves(samples):
    """The camera circles a fox about 5 units away, so its steps count as much as its turns."""
    (scene,) = from_config(configured(dl3dv=samples / "posed/fox", dl3dv_fps=2)).scenes
    footage, poses = scene.read()
    assert (len(footage.files), len(poses)) == (50, 67)
    greys = {n: np.mean(read_image(x).resize((64, 64)), -1) for n, x in footage.files.items()}
    pairs = list(itertools.pairwise(greys))
    vx, vy, _, yaw, pitch, _ = np.transpose([camera_motion(poses[a], poses[b]) for a, b in pairs])
    right, down = np.transpose([shift(greys[a], greys[b]) for a, b in pairs])
    assert agreement(yaw + vx / 5, right) > 0.8 and agreement(vy / 5 - pitch, down) > 0.8
