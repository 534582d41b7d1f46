import dataclasses

import numpy as np
import pytest
from scipy import ndimage

from sdm_jax.config import load_config
from sdm_jax.data.sources import procedural
from sdm_jax.errors import UserError
from sdm_jax.labels import Label
from sdm_jax.main import main
from sdm_jax.scenes.world import truth
from sdm_jax.scenes.world.clips import render_clip
from tests.helpers import flags
from tests.pictures import photograph

SIZE = 64


@pytest.fixture(scope="module")
def clips():
    return [render_clip("train", index, 3, SIZE) for index in range(16)]


def origins(clip):
    """Where each pixel of frame 1 was in frame 0 if only the camera moved, and how deep."""
    pixels = np.stack([*np.indices((SIZE, SIZE))[::-1] + 0.5, np.ones((SIZE, SIZE))], axis=-1)
    points = pixels @ np.linalg.inv(clip.intrinsics[1]).T * clip.depth[1][..., None]
    move = np.linalg.inv(clip.camera_to_world[0]) @ clip.camera_to_world[1]
    seen = (points @ move[:3, :3].T + move[:3, 3]) @ clip.intrinsics[0].T
    return seen[..., :2] / seen[..., 2:], seen[..., 2], pixels[..., :2]


def test_poses_depth_and_masks_explain_the_frames(clips):
    likeness = []
    for clip in clips:
        place, depth, _ = origins(clip)

        def before(image, place=place):
            return ndimage.map_coordinates(image, np.moveaxis(place, -1, 0)[::-1] - 0.5, order=1)

        static = (np.abs(place / SIZE - 0.5) < 0.48).all(axis=-1) & ~clip.mask[1]
        static &= before(clip.mask[0].astype(float)) == 0
        assert np.median(np.abs(before(clip.depth[0]) / depth - 1)[static]) < 0.005
        first, second = clip.frames[:2].mean(axis=-1)
        likeness.append(np.corrcoef(before(first)[static], second[static])[0, 1])
    assert np.median(likeness) > 0.95 and min(likeness) > 0.7


def test_the_three_kinds_are_what_their_labels_say(clips):
    for clip in clips:
        assert clip.mask.any() == (clip.label != Label.STATIC_SCENE)
        if clip.label == Label.STATIC_CAMERA:
            assert not np.ptp(clip.camera_to_world, axis=0).any()
            assert np.ptp(clip.mover_positions[:, 0], axis=0).any()
    assert [clip.label for clip in clips[:4]] == [0, 0, 1, 2]


def test_the_cheap_truth_is_the_rendered_clips(clips):
    for index, clip in enumerate(clips):
        scene = truth.geometry("train", index, 3)
        np.testing.assert_array_equal(scene.camera_to_world, clip.camera_to_world)
        np.testing.assert_allclose(scene.mover_areas.sum(1), clip.mask.mean((1, 2)), atol=0.02)
        place, _, pixels = origins(clip)
        found = truth.displacements(scene, clip.depth)[0].reshape(SIZE, SIZE, 2)
        np.testing.assert_allclose(found * SIZE, pixels - place, atol=1e-3)


def test_photographs_change_the_frames_and_nothing_else(clips, tmp_path):
    (tmp_path / "trip").mkdir()
    photograph().save(tmp_path / "trip" / "Ä 1.JPG")
    overrides = {"features.image_size": SIZE, "data.world.frames": 3, "data.world.clips": 4}
    plain, own = (
        procedural.world(load_config("smoke", overrides | {"data.photos": photos}))
        for photos in ("", str(tmp_path))
    )
    assert plain.stamp != own.stamp
    np.testing.assert_array_equal(plain.splits[0].clip(3).frames, clips[3].frames)
    painted = own.splits[0].clip(3)
    assert (painted.frames != clips[3].frames).any() and (painted.depth == clips[3].depth).all()
    with pytest.raises(UserError, match="absent holds no images"):
        procedural.world(load_config("smoke", {"data.photos": str(tmp_path / "absent")}))


def test_render_writes_each_clip_with_its_truth(clips, tmp_path):
    overrides = {"features.image_size": SIZE, "data.mix": "world", "data.root": str(tmp_path)}
    overrides |= {
        f"data.world.{k}": x for k, x in dict(clips=4, validation_clips=0, frames=3).items()
    }
    assert main(["render", "--config=smoke", *flags(overrides)]) == 0
    read = procedural.world(load_config("smoke", overrides)).splits[0].read(3)
    for name, expected in dataclasses.asdict(clips[3]).items():
        np.testing.assert_allclose(getattr(read, name), expected, rtol=1e-3 * (name == "depth"))
