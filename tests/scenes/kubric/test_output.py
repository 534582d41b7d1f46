import json

import numpy as np
import pytest

from sdm_jax.errors import UserError
from sdm_jax.labels import Label
from sdm_jax.scenes.kubric import output
from tests.scenes.kubric.fakes import track, write_scene


def test_real_metadata_reprojects_onto_kubrics_own_image_positions(samples):
    folder = samples / "annotations" / "kubric"
    motion, splits = output.read_metadata(folder)
    assert (motion.label, splits, motion.times[12]) == (Label.STATIC_CAMERA, {"train"}, 1.0)
    cameras = motion.camera_to_world
    seen = np.einsum(
        "kti,tij->ktj", motion.object_positions - cameras[:, :3, 3], cameras[:, :3, :3]
    )
    assert seen[..., 2].min() > 0
    pixels = 280 * seen[..., :2] / seen[..., 2:] + 128  # [K, T, 2]
    objects = json.loads((folder / "metadata.json").read_bytes())["instances"]
    np.testing.assert_allclose(pixels, [body["image_positions"] for body in objects], atol=1e-3)


SPINNING = dict(track(2), quaternions=[[1, 0, 0, 0], [0.8, 0, 0, 0.6]])


@pytest.mark.parametrize(
    ("camera", "objects", "label"),
    [
        (track(2, 1), [], Label.STATIC_SCENE),
        (track(2, 1), [track(2, 1e-5)], Label.STATIC_SCENE),
        (track(2), [track(2), track(2, 1)], Label.STATIC_CAMERA),
        (track(2, 1), [SPINNING], Label.UNLABELLED),
        (SPINNING, [track(2, 1)], Label.UNLABELLED),
    ],
)
def test_the_label_comes_from_the_poses(tmp_path, camera, objects, label):
    assert output.read_metadata(write_scene(tmp_path, camera, objects)).motion.label == label


@pytest.mark.parametrize(("rate", "picked"), [(12, [0, 6]), (2, range(12)), (8, [0, 4, 8])])
def test_frames_are_picked_by_time(tmp_path, rate, picked):
    frames = np.stack(list(output.iter_frames(write_scene(tmp_path, track(12), [], rate), 2, 16)))
    assert frames.shape[1:] == (16, 16, 3)
    assert frames[:, 0, 0, 0].tolist() == list(picked)


def test_a_lost_frame_is_named(tmp_path):
    (write_scene(tmp_path, track(3), []) / "rgba_00001.png").unlink()
    with pytest.raises(UserError, match="rgba_00001.png: cannot be read"):
        list(output.iter_frames(tmp_path, 2, 8))


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"camera"', '"lens"', "has no entry 'camera'"),
        ('"num_frames": 3', '"num_frames": 4', "3 poses for 4 frames"),
        ('"frame_rate": 2', '"frame_rate": 0', "the frame rate is 0"),
        ("[1, 0, 0, 0], ", "", "is not Kubric's metadata"),
        ("0, 1]", "0, NaN]", "a position is not a number"),
        ("}", "", "is not Kubric's metadata"),
    ],
)
def test_bad_metadata_is_refused_with_the_cause(tmp_path, old, new, said):
    path = write_scene(tmp_path, track(3), [track(3)]) / "metadata.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UserError, match=f"{path}: .*{said}"):
        output.read_metadata(tmp_path)
