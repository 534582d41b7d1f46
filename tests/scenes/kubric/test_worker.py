"""Real Kubric and Blender. Skipped until `make kubric` has been run."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from scipy.spatial import Delaunay

from sdm_jax.config import load_config
from sdm_jax.data.sources import kubric
from sdm_jax.main import main
from sdm_jax.scenes.kubric import output
from sdm_jax.scenes.synthetic.recipe import intrinsics, label_of
from tests.helpers import flags
from tests.scenes.kubric import fakes

ENVIRONMENT = Path(__file__).parents[3] / ".venv-kubric"
SIZE, FRAMES = 64, 3
PIXELS = np.stack([*np.meshgrid(*[np.arange(SIZE) + 0.5] * 2), np.ones((SIZE, SIZE))], axis=-1)

pytestmark = pytest.mark.skipif(
    not (ENVIRONMENT / "installed").exists(), reason="Kubric's environment is absent"
)


def settings(root, **options):
    options |= dict(python=str(ENVIRONMENT / "bin/python"), frames=FRAMES, validation_clips=0)
    probe = {"probe.kubric.clips": 0, "probe.kubric.test_clips": 1}
    return fakes.overrides(root, clips=4, **options) | probe | {"features.image_size": SIZE}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    chosen = settings(tmp_path_factory.mktemp("plain"))
    assert main(["render", "--config=smoke", *flags(chosen)]) == 0
    return chosen


def scenes(chosen):
    return kubric.scenes_of(load_config("smoke", chosen), ("train", "test"))


def project(points, camera_to_world):
    """World [..., 3] -> pixels [..., 2]."""
    seen = (points - camera_to_world[:3, 3]) @ camera_to_world[:3, :3] @ intrinsics(SIZE).T
    return seen[..., :2] / seen[..., 2:]


def masks_and_boxes(folder):
    """For each frame: the mask, the image of the object's box, and that of its centre."""
    motion = output.read_metadata(folder).motion
    (body,) = json.loads((folder / "metadata.json").read_bytes())["instances"]
    for t, camera in enumerate(motion.camera_to_world):
        mask = np.asarray(Image.open(folder / f"segmentation_{t:05d}.png")) == 1
        box = Delaunay(project(np.array(body["bboxes_3d"][t]), camera))
        centre = project(motion.object_positions[0, t], camera)
        yield mask, box.find_simplex(PIXELS[..., :2]) >= 0, centre


def test_the_poses_give_each_kind_of_clip(plain):
    rendered = scenes(plain)
    labels = [output.read_metadata(rendered.path(*key)).motion.label for key in rendered]
    assert labels == [label_of(*key) for key in rendered]
    assert len(set(labels)) == 3


@pytest.mark.parametrize("key", [("train", 2), ("train", 3), ("test", 0)])
def test_poses_reproject_onto_the_masks(plain, key):
    for mask, box, (x, y) in masks_and_boxes(scenes(plain).path(*key)):
        assert mask[int(y), int(x)]
        assert not (mask & ~ndimage.binary_dilation(box)).any()


@pytest.mark.parametrize("index", [0, 1])
def test_camera_poses_explain_how_the_ground_moves(plain, index):
    folder = scenes(plain).path("train", index)
    first, *_, last = output.read_metadata(folder).motion.camera_to_world
    before, *_, after = (x[..., 1].astype(float) for x in output.iter_frames(folder, 2, SIZE))
    rays = PIXELS @ np.linalg.inv(intrinsics(SIZE)).T @ first[:3, :3].T
    reach = -first[2, 3] / rays[..., 2]
    there = project(first[:3, 3] + reach[..., None] * rays, last) - 0.5
    near = (reach > 0) & (reach < 20) & ((there > 0) & (there < SIZE - 1)).all(axis=-1)
    warped = ndimage.map_coordinates(after, there[near].T[::-1], order=1)
    assert np.abs(warped - before[near]).mean() < 0.3 * np.abs(after - before)[near].mean()


def test_the_scenes_are_extracted_and_trained_on(plain, tmp_path, capsys):
    options = ["--config=smoke", *flags(plain), "--config.steps=4"]
    assert main(["extract", *options]) == 0
    assert "kubric: 4 videos, 12 frames" in capsys.readouterr().err
    assert main(["train", *options, f"--workdir={tmp_path}", "--config.log_every=1"]) == 0
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    losses = [row["loss"] for row in rows if "loss" in row]
    assert losses[-1] < losses[0]


def with_assets(folder):
    for i, sides in enumerate([(1, 1.3, 1.6), (0.3, 0.2, 0.25)]):
        fakes.write_box(folder / "objects" / str(i) / "visual_geometry.obj", sides)
        fakes.write_panorama(folder / "skies" / f"{i}.hdr", seed=i)
    assets = dict(objects=str(folder / "objects"), backgrounds=str(folder / "skies"))
    return settings(folder / "data", **assets)


def test_the_users_assets_are_shown_where_the_poses_put_them(tmp_path):
    rendered = scenes(with_assets(tmp_path))
    assert rendered.render(worker=0, workers=3) == 3
    used = []
    for folder in (rendered.path("train", 3), rendered.path("test", 0)):
        frames = output.iter_frames(folder, 2, SIZE)
        for frame, (mask, box, _) in zip(frames, masks_and_boxes(folder), strict=True):
            assert (mask & box).sum() > 0.9 * (mask | box).sum()
            assert frame[mask].mean(axis=0).argmax() == 0  # the texture's red
            assert frame[~mask].mean(axis=0).argmin() == 0  # the panorama's green and blue
        content = json.loads((folder / "metadata.json").read_bytes())
        used += [content["metadata"]["background"], content["instances"][0]["asset_id"]]
    assert len(set(used)) == 4


def test_a_broken_asset_is_named(tmp_path, refusal):
    chosen = with_assets(tmp_path)
    for i in range(2):
        (tmp_path / "skies" / f"{i}.hdr").write_text(f"not a panorama {i}")
    message = refusal("render", "--config=smoke", *flags(chosen))
    assert "Missing textures" in message
    assert str(tmp_path / "skies") in message
    assert not list((tmp_path / "data").rglob("*.json"))
