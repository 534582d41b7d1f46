"""The motion that `sdm visualize` reads from tokens and draws on frames."""

import dataclasses
import io

import av
import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from sdm_jax.commands import visualize
from sdm_jax.embedding import motion_video
from sdm_jax.layers.grid import UNIT, places
from sdm_jax.main import main
from sdm_jax.sdm.matching import fields
from sdm_jax.sdm.trained import Motion
from sdm_jax.video.cuts import MarkedVideo
from tests.helpers import write_frames, write_video
from tests.models import random_model, small_model
from tests.pictures import filmed

GRID = places(motion_video.SIDE**2).reshape(motion_video.SIDE, motion_video.SIDE, 2)


def pixels_of(picture, colour):
    """The (x, y) of each pixel that has nearly this colour."""
    return np.argwhere(np.abs(np.asarray(picture, int) - colour).max(axis=-1) < 40)[:, ::-1]


@pytest.mark.parametrize("axis", range(6))
def test_a_pose_moves_the_picture_as_a_pinhole_camera_does(axis):
    pose, extent = np.eye(6)[axis] * (0.002 if axis < 3 else 0.1), np.array([1, 0.5])
    points = np.dstack([(GRID - 0.5) * extent / motion_video.FOCAL_LENGTH, np.ones(GRID.shape[:2])])
    seen = (points - pose[:3]) @ Rotation.from_euler("YXZ", pose[3:], degrees=True).as_matrix()
    moved = seen[..., :2] / seen[..., 2:] * motion_video.FOCAL_LENGTH / extent + 0.5
    np.testing.assert_allclose(motion_video.pose_field(pose, extent), moved - GRID, atol=2e-5)


def test_fields_give_the_region_unless_the_readout_says_that_nothing_moves():
    options = {"model.matching": True, "model.width": 72, "features.brightness": 4}
    model = random_model(options)
    disc = np.linalg.norm(GRID - [0.3, 0.6], axis=-1) < 0.2
    affine = np.array([0, 0, 0, -0.05 / UNIT, 0, 0])
    residual = np.asarray(fields.residual_token(affine, np.where(disc, 8.0, -8).ravel(), 72))
    motion = Motion(np.eye(72)[0] * 0.02 / UNIT, residual)
    found = motion_video.read_flow(model, motion, 1)
    np.testing.assert_allclose(found.camera, np.broadcast_to([0.02, 0], GRID.shape), atol=1e-6)
    np.testing.assert_allclose(found.shift, [0, -0.05], atol=0.005)
    assert ((found.region > 0) != disc).mean() < 0.02
    still = dataclasses.replace(model, probes=dict(object=np.zeros_like))
    assert motion_video.read_flow(still, motion, 1)[1:] == (None, None)


def test_a_warping_model_is_drawn_by_the_displacements_that_it_warps_by():
    model = random_model({"model.warping": True})
    motion = Motion(*np.random.default_rng(0).normal(size=(2, 32)).astype(np.float32))
    own = model.model.bind({"params": model.params}).primary_displacement
    expected = own(motion.primary, motion_video.SIDE**2).reshape(GRID.shape)
    np.testing.assert_allclose(motion_video.read_flow(model, motion, 1).camera, expected, atol=1e-5)


def test_arrows_point_along_the_motion_and_the_region_follows_its_object():
    picture = Image.new("RGB", (72, 72), "grey")
    camera = np.broadcast_to([0.25, 0], GRID.shape)
    x, y = pixels_of(
        motion_video.with_motion(picture, motion_video.Flow(camera), 0, 2), motion_video.CAMERA
    ).T
    assert np.ptp(x) == pytest.approx(36, abs=3) and x[np.abs(y - 36) > 3].min() > 36  # the head

    picture, region = Image.new("RGB", (400, 200)), 0.1 - np.linalg.norm(GRID - [0.7, 0.6], axis=-1)
    moving = motion_video.Flow(camera, np.array([0, 0.2]), region)
    for phase, centre in ((1, [280, 120]), (0, [180, 80])):
        marked = pixels_of(motion_video.with_motion(picture, moving, phase, 1), motion_video.OBJECT)
        np.testing.assert_allclose((marked.min(axis=0) + marked.max(axis=0)) / 2, centre, atol=4)


def test_the_video_keeps_its_aspect_and_nothing_is_drawn_across_a_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(motion_video, "LONGER_SIDE", 288)
    shot = filmed(0.004, frames=12, size=(160, 80))[..., :1].repeat(3, axis=-1)  # grey
    path = write_frames(tmp_path / "a.mkv", [*shot[:10], *(255 - shot[:11])], rate=8)
    model, marked = small_model(), list(MarkedVideo(path, 2, 32))[1:]
    content = motion_video.motion_video(model, path, marked, first=1)
    with av.open(io.BytesIO(content)) as container:
        assert container.streams.video[0].average_rate == 12
        frames = np.array([x.to_ndarray(format="rgb24") for x in container.decode(video=0)])
    assert frames.shape == (24, 144, 288, 3)
    coloured = (np.ptp(frames[:, :90], axis=-1) > 60).sum(axis=(1, 2)) > 100  # H.264 leaves a few.
    assert coloured.tolist() == [True] * 6 + [False] * 6 + [True] * 12
    before, across, *after = motion_video.motions_within_shots(model, marked)
    alone = model.encode(np.array([x.frame for x in marked[2:]]))
    assert before is not None and across is None
    np.testing.assert_allclose(np.stack(after, axis=1), alone, atol=1e-5)


@pytest.mark.parametrize("probed", [True, False])
def test_the_command_writes_it_if_the_tokens_can_be_read(probed, tmp_path, monkeypatch):
    model = small_model() if probed else dataclasses.replace(small_model(), probes={})
    monkeypatch.setattr(visualize, "load", lambda _: model)
    monkeypatch.setattr(visualize.views, "figures", lambda *_: {})
    monkeypatch.setattr(visualize.views, "video", lambda *_: b"")
    monkeypatch.setattr(motion_video, "LONGER_SIDE", 96)
    video = write_video(tmp_path / "a.mkv", 2, seed=0)
    assert main(["visualize", str(video), f"--out={tmp_path}"]) == 0
    assert (tmp_path / "motion.mp4").exists() == probed
