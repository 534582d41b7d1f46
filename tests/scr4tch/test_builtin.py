"""The model in the package, from a video to its files. Most tests share one size of frame."""

import functools
import json
import types
from unittest import mock

import jax
import numpy as np
import pytest
from PIL import Image

from sdm_jax.config import load_config
from sdm_jax.data.sources import masked
from sdm_jax.evaluation.scr4tch import metrics, real, rendered
from sdm_jax.main import main
from sdm_jax.scr4tch import geometry, task, trained
from sdm_jax.scr4tch.loss import Batch
from sdm_jax.scr4tch.parts import Phase
from sdm_jax.scr4tch.rasteriser import Rasteriser
from sdm_jax.scr4tch.reconstruction import folder, viewer, windows
from sdm_jax.scr4tch.workload import Scr4tchWorkload
from sdm_jax.video.images import resize
from tests.helpers import write_frames
from tests.scr4tch import films
from tests.scr4tch.readers import read_camera, read_ply

# Other tests compile without optimisation, but these renders are large enough to repay it.
optimised = functools.partial(jax.jit, compiler_options=dict(xla_backend_optimization_level=2))


@pytest.fixture(scope="module", autouse=True)
def _optimised_renders():
    with mock.patch.object(trained, "_render", optimised(Rasteriser.__call__, static_argnums=0)):
        yield


@pytest.fixture(scope="module")
def model():
    return trained.load()


def test_it_is_small_and_was_trained_by_its_config(model):
    assert sum(x.stat().st_size for x in trained.BUILTIN_FOLDER.iterdir()) < 10e6
    config = json.loads(load_config("scr4tch_builtin").to_json())
    config["data"]["root"] = model.config.data.root
    assert json.loads(model.config.to_json()) == config and model.step == config["steps"]


def test_a_slow_video_with_bars_and_a_cut_gives_whole_frames_and_a_scene_for_each_shot(
    tmp_path, capsys
):
    (first, masks), last = films.sliding(5), films.sliding(5, seed=5)[0]
    frames = np.pad(np.concatenate([first, 255 - last // 2]), [(0, 0), (12, 12), (0, 0), (0, 0)])
    video, out = write_frames(tmp_path / "clip.mkv", frames, rate=2), tmp_path / "scene"
    assert main(["reconstruct", str(video), f"--out={out}"]) == 0
    said = capsys.readouterr()
    assert "10 frames in 2 shots" in said.err and "warning" not in said.err and not said.out

    cameras = json.loads((out / "transforms.json").read_text())
    assert (cameras["h"], cameras["w"]) == (films.HEIGHT, films.WIDTH)
    assert [(x["time"], x["shot"]) for x in cameras["frames"]] == [
        (t / 2, t // 5) for t in range(10)
    ]
    assert json.loads((out / "shot_001.json").read_text())["frames"] == cameras["frames"][5:]
    np.testing.assert_allclose(cameras["frames"][5]["transform_matrix"], geometry.OPENGL, atol=1e-6)
    found = np.array([Image.open(out / f"masks/{t:06d}.png") for t in range(5)]) > 127
    assert metrics.mask_scores(found, masks)["IoU"] > 0.6

    # Frame 3 gives no Gaussians, so its mover is in place only if theirs have been carried there.
    # The render has smaller pixels than the scene, as a viewer's has, and must show no gaps.
    render = optimised(Rasteriser(2 * films.HEIGHT, 2 * films.WIDTH, 4, 128))
    views = [
        render(read_ply(out / f"gaussians/{t:06d}.ply"), read_camera(cameras, 3)) for t in (3, 2)
    ]
    images = [np.asarray(x.over(0.5))[::2, ::2][masks[3]][None] for x in views]
    moved, unmoved = (metrics.psnr(x, first[3][masks[3]][None] / 255) for x in images)
    assert moved > 20 and moved > unmoved + 5 and np.quantile(views[0].alpha, 0.05) > 0.75
    assert "__VISER_EMBED_DATA__=" in (out / "scene.html").read_text("utf-8")


def test_too_small_a_disk_is_refused_before_any_scene(tmp_path, monkeypatch, refusal):
    monkeypatch.setattr("shutil.disk_usage", lambda _: types.SimpleNamespace(free=6e6))
    video = write_frames(tmp_path / "clip.mkv", films.sliding(3)[0], rate=2)
    assert "3 frames need" in refusal("reconstruct", video, "--out", tmp_path / "scene")
    assert list(tmp_path.iterdir()) == [video]


def test_a_long_video_is_refused_from_its_header(tmp_path, monkeypatch, refusal):
    monkeypatch.setattr("shutil.disk_usage", lambda _: types.SimpleNamespace(free=1e8))
    video, decoded = write_frames(tmp_path / "a.mkv", [films.texture(0, 32, 32)] * 999, 6), []
    monkeypatch.setattr("sdm_jax.video.reading._check_mean_rate", lambda *x: decoded.append(x))
    assert "999 frames need" in refusal("reconstruct", video, "--out", tmp_path / "scene")
    assert not decoded  # It is called at the video's end.


def test_neither_a_killed_run_nor_viser_spoils_a_fixed_cameras_files(tmp_path, monkeypatch, capsys):
    video, out = write_frames(tmp_path / "clip.mkv", films.sliding(3)[0], rate=2), tmp_path / "out"
    for left in (".sdm-partial-x1/images", ".sdm-partial/files/images"):
        (out / left).mkdir(parents=True)
    monkeypatch.setattr(viewer.Recording, "page", mock.Mock(side_effect=RuntimeError("no port")))
    assert main(["reconstruct", str(video), f"--out={out}"]) == 0
    assert "scene.html is left out" in capsys.readouterr().err
    assert len(list(out.glob("gaussians/*.ply"))) == 3 and not list(out.glob(".*"))
    frames = json.loads((out / "transforms.json").read_text())["frames"]
    centres = np.float32([x["transform_matrix"] for x in frames])[:, :3, 3]
    assert 0 < np.abs(centres - centres.mean(axis=0)).max() < 1e-5  # nerfstudio divides by it.


def test_a_shot_of_one_frame_gets_one_view(model):
    video = np.array([model.framing(x) for x in films.sliding(4)[0]])
    views = list(folder._views(model, video, [range(3), range(3, 4)]))
    assert [view for _, view in views] == [0, 1, 2, 0]
    np.testing.assert_array_equal([window.frames[view] for window, view in views], video)


def test_the_page_holds_the_background_once_and_a_mover_at_each_time(model, monkeypatch):
    monkeypatch.setattr(viewer, "MAX_FRAMES", 4)
    recording = viewer.Recording(2)
    for window in windows.join(model, np.array([model.framing(x) for x in films.sliding(5)[0]])):
        for view in window.new:
            recording.add(window, view, np.array([0, 2]))
    (shot,) = recording._shots
    assert recording.frames == 4
    assert sum(len(x.means) for x in shot.background) == pytest.approx(
        films.HEIGHT * films.WIDTH, rel=0.1
    )
    places = [
        np.median(x.means[:, 0] / x.means[:, 2]) * shot.contexts[0].focal for x in shot.movers
    ]
    np.testing.assert_allclose(np.diff(places), films.STEP, atol=2)


def test_stretches_join_into_one_path_at_one_scale(model, monkeypatch):
    monkeypatch.setattr(windows, "STRETCH", 4)
    clip = films.walking(7)

    def infer(_, estimate):  # The network does not change the cameras.
        return types.SimpleNamespace(cameras=estimate.cameras)

    path, _ = windows.trajectory(
        types.SimpleNamespace(config=model.config, model=model.model, infer=infer), clip.frames
    )
    true = np.linalg.inv(clip.camera_to_world[0]) @ clip.camera_to_world
    assert metrics.rotation_errors(path, true).max() < 1.5
    length = np.linalg.norm(np.diff(true[:, :3, 3], axis=0), axis=1).sum()
    assert metrics.trajectory_error(path[:, :3, 3], true[:, :3, 3]) < 0.02 * length


def test_its_scenes_move_as_rendered_ones_do(model, monkeypatch):
    monkeypatch.setattr(rendered, "MATCHED_SIZE", 128)
    clips = [x for i in range(8) if (x := rendered.clip(model.config, "test", i)).masks.any()]
    _, movers, static, moving = rendered.camera_by_time(model, clips)[0]
    assert movers.value > movers.baselines["undeformed"] + 1
    assert moving.value > 0.5 * moving.baselines["truth"] > static.value


def test_a_batch_has_the_planned_shapes_and_trains_each_head(model):
    config = load_config("scr4tch_builtin", {"batch_size": 1, "features.image_size": 96})
    workload = Scr4tchWorkload(config, jax.devices()[:1])
    frames = resize(films.sliding(3)[0], 96)[None]
    found = task.estimates(workload.learner.model, frames, 1)
    batch = Batch(frames, np.uint32([[0, 1]]), np.float32([0.5]), Phase.RENDERED, found)
    assert jax.tree.map(np.shape, batch) == jax.tree.map(np.shape, workload.random_batch())
    gradient, _ = jax.jit(jax.grad(workload.learner.loss, has_aux=True))(model.params, batch)
    sizes = {name: max(np.abs(x).max() for x in jax.tree.leaves(y)) for name, y in gradient.items()}
    assert all(
        sizes[x] > 0 for x in ("mask_refiner", "gaussian_refiner", "deformation_out", "trunk")
    )
    assert np.isfinite(list(sizes.values())).all() and sizes["pose_out"] == 0


def test_real_cameras_views_and_masks(model, samples, tmp_path):
    if not (filmed := samples.parent / "real" / "camera").is_dir():
        pytest.skip("the real footage is absent")
    for path in filmed.glob("fox.*"):
        (tmp_path / path.name).symlink_to(path)
    cameras, views, *_ = real.footage(model, real.read_footage(tmp_path, 9), lpips=False)
    turn_error, turn_sign, heading = (x.value for x in cameras.scores)
    assert turn_error < 0.12 and turn_sign == 1 and heading > 0.8
    assert views.scores[0].value > max(views.scores[0].baselines.values())
    assert real.davis(model, masked.read_davis(str(samples / "masks")), 1).scores[0].value > 0.4


def test_a_path_and_its_csv_rows_convert_both_ways():
    rows = np.random.default_rng(0).normal(0, 10, (4, 6))
    path = real.path_of(rows)
    np.testing.assert_allclose(real.motion_of(path), rows)
    np.testing.assert_allclose(path[1, :3, 3], rows[0, :3])
