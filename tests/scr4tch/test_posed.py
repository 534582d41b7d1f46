import json
import re

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from sdm_jax.errors import UserError
from sdm_jax.evaluation.scr4tch import metrics
from sdm_jax.scr4tch import posed
from sdm_jax.scr4tch.geometry import compose

RNG = np.random.default_rng(0)
POSES = compose(Rotation.random(3, RNG).as_matrix(), RNG.normal(size=(3, 3)))
NUMBERS = (2, 9, 10)


def write(folder, layout):
    """Three 12 x 8 images with a focal length of 16 pixels, listed backwards where they may be."""
    names = [f"image_l/{n}.png" for n in NUMBERS]
    if layout == "7-Scenes":
        names = [f"frame-{n}.color.png" for n in NUMBERS]
    (folder / "image_l").mkdir(parents=True)
    for name, n in zip(names, NUMBERS, strict=True):
        Image.new("RGB", (12, 8), (n, n, n)).save(folder / name)
    pairs = [("image_l/absent.png", np.eye(4)), *zip(names, POSES, strict=True)][::-1]
    files = {"intrinsics.json": json.dumps(dict(fx=16, width=12))}
    if layout == "NeRF":
        frames = [
            dict(file_path=f"./{x}", transform_matrix=(y * [1, -1, -1, 1]).tolist())
            for x, y in pairs
        ]
        files = {"transforms.json": json.dumps(dict(fl_x=32, w=24, frames=frames))}
    elif layout == "Long-LRM":
        frames = [dict(file_path=x, w2c=np.linalg.inv(y).tolist(), fx=16, w=12) for x, y in pairs]
        files = {"opencv_cameras.json": json.dumps(dict(frames=frames))}
    elif layout == "KITTI":
        np.savetxt(folder / "poses.txt", POSES[:, :3].reshape(3, 12), newline="\r\n")
    elif layout == "7-Scenes":
        for n, pose in zip(NUMBERS, POSES, strict=True):
            np.savetxt(folder / f"frame-{n}.pose.txt", pose, delimiter="\t")
    else:
        track = np.c_[NUMBERS, POSES[:, :3, 3], Rotation.from_matrix(POSES[:, :3, :3]).as_quat()]
        np.savetxt(folder / "groundtruth.txt", track, header="t", delimiter=",")
        files["rgb.txt"] = "".join(f"{n}.01 image_l/{n}.png\n" for n in NUMBERS)
    for name, text in files.items():
        (folder / name).write_text(text, "utf-8-sig")
    return folder


@pytest.mark.parametrize("layout", ["NeRF", "Long-LRM", "KITTI", "7-Scenes", "TUM"])
def test_every_layout_gives_the_same_sequence_and_names_damage(tmp_path, layout):
    folder = write(tmp_path / "a" / "my [set]", layout)
    assert posed.find(tmp_path) == [folder]
    found = posed.read(folder, 4)
    np.testing.assert_allclose(found.poses, POSES, atol=1e-12)
    assert found.focal == pytest.approx(2) and tuple(found.frames[:, 0, 0, 0]) == NUMBERS
    for path in [*folder.glob("*.txt"), *folder.glob("*.json")]:
        path.write_text("[1, 2]")
    with pytest.raises(UserError, match="cannot be read"):
        posed.read(folder, 4)


@pytest.mark.parametrize("layout", ["NeRF", "Long-LRM", "KITTI", "7-Scenes", "TUM"])
def test_quoted_numbers_are_numbers(tmp_path, layout):
    write(tmp_path, layout)
    for path in [*tmp_path.glob("*.txt"), *tmp_path.glob("*.json")]:
        text = path.read_text("utf-8-sig")
        path.write_text(re.sub(r"(?<![\w/.+-])-?\d[\d.e+-]*", r'"\g<0>"', text))
    found = posed.read(tmp_path, 4)
    np.testing.assert_allclose(found.poses, POSES, atol=1e-12)
    assert found.focal == pytest.approx(2)


def test_nerfs_bare_names_smaller_copies_and_several_folders_are_read_in_order(tmp_path):
    names = ["a/images/1", "a/images/2", "b/images/0"]
    for n, name in enumerate(names):
        (path := tmp_path / f"{name}.PNG".replace("images", "images_4")).parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.new("RGB", (8, 8), (n, n, n)).save(path)
    matrices = (POSES * [1, -1, -1, 1]).tolist()
    frames = [dict(file_path=x, transform_matrix=y) for x, y in zip(names, matrices, strict=True)]
    (tmp_path / "transforms.json").write_text(json.dumps(dict(camera_angle_x=1, frames=frames)))
    found = posed.read(tmp_path, 4)
    np.testing.assert_allclose(found.poses, POSES, atol=1e-12)
    assert found.frames[:, 0, 0, 0].tolist() == [0, 1, 2]


def test_the_real_sequences_are_read(samples):
    found = {x.name: posed.read(x, 8) for x in posed.find(samples / "posed")}
    counts = dict(fox=50, kitti_1=51, mydesk=90, seven_scenes=167, tum_fr1_rpy=241)
    assert {name: len(x.poses) for name, x in found.items()} == counts
    assert found["fox"].focal == pytest.approx(1375.52 / 1080)
    driven = metrics.steps(found["kitti_1"].poses)[:, :3, 3]
    assert metrics.direction_errors(driven, np.array([0, 0, 1]), folded=False).max() < 5
