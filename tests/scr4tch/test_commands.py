"""Every command, on one smoke run. Its step takes long to compile, so they share a file."""

import json
import shutil
import signal
from pathlib import Path
from unittest import mock

import av
import chex
import jax
import numpy as np
import pytest
from PIL import Image

from sdm_jax.config import load_config
from sdm_jax.data.sources import masked
from sdm_jax.evaluation.scr4tch import real
from sdm_jax.main import main
from sdm_jax.performance import bench_scr4tch, timing
from sdm_jax.scr4tch import geometry, rasteriser, trained
from sdm_jax.scr4tch.loss import Learner
from sdm_jax.scr4tch.parts import Phase
from sdm_jax.scr4tch.rasteriser import Rasteriser, front_to_back
from sdm_jax.scr4tch.reconstruction import folder as reconstruction
from sdm_jax.scr4tch.reconstruction import windows
from sdm_jax.training.metrics import Metrics
from sdm_jax.training.step import op_by_op
from sdm_jax.video.reading import iter_frames
from tests.helpers import figures, flags, on_one_device, snapshot, write_video, write_videos
from tests.scr4tch.readers import read_camera, read_ply
from tests.scr4tch.test_posed import write as write_posed

OVERRIDES = {"mesh.fsdp": 2, "features.fps": 2, "adapt.learning_rate": 0.01}
# A barely trained scene is so flat that rounding swaps a few Gaussians, and AdamW's first updates
# magnify that. The runs that are compared draw them in a fixed order.
IN_ORDER = mock.patch.object(rasteriser, "front_to_back", lambda x: np.arange(len(x.opacities)))


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scr4tch")
    videos = write_videos(folder / "my videos", [5, 6, 7, 2])
    data = {"data.root": folder / "data", "data.videos": videos, "data.mix": "synthetic,videos"}
    return ["--config=scr4tch_smoke", *flags(OVERRIDES | data)]


@pytest.fixture(scope="module")
def run(arguments, tmp_path_factory):
    """Unbroken, on four devices."""
    folder = tmp_path_factory.mktemp("runs") / "a <run>"
    Learner._clip_loss.clear_cache()  # An earlier trace would not have the order.
    with IN_ORDER:
        assert main([*arguments, f"--workdir={folder}", "--config.profile_steps=5,6"]) == 0
    yield folder
    Learner._clip_loss.clear_cache()


@pytest.fixture
def first_stage(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "stopped")
    for step in ("4", "6"):
        shutil.rmtree(copy / "checkpoints" / step)
    return copy


@pytest.fixture
def printed(capsys):
    def call(*arguments):
        capsys.readouterr()
        assert main([*map(str, arguments)]) == 0
        return capsys.readouterr().out

    return call


def test_one_device_resumes_across_the_border_with_the_figures_of_four(
    arguments, run, first_stage, capsys
):
    with IN_ORDER, on_one_device():
        assert main([*arguments, f"--workdir={first_stage}", "--config.mesh.fsdp=1"]) == 0
    assert "Resuming from step 2" in capsys.readouterr().err
    assert json.loads((first_stage / "run.json").read_text())["devices"] == 1
    assert ["dynamic" in row for row in figures(run)] == [False] * 3 + [True] * 3
    assert figures(first_stage) == [pytest.approx(x, rel=1e-3, abs=1e-6) for x in figures(run)]


def test_stage_1_leaves_the_layers_of_stage_2_as_they_began(first_stage):
    config = load_config("scr4tch_smoke")
    first = op_by_op(Learner.of(config).init, jax.random.key(config.seed))
    found = trained.restore(first_stage, config, 2)
    same = {x: jax.tree.all(jax.tree.map(np.array_equal, first[x], found[x])) for x in first}
    assert same["pose_in"] and same["pose_out"] and same["deformer"] and not same["trunk"]


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("parts.routing=false", "config.parts.routing=True, not False"),
        ("optimizer.skip_norm=0", "cannot turn skipping on or off"),
        ("data.mix=kubric", "Scr4tch reads synthetic or world or videos"),
        ("features.image_size=20", "a multiple of 8"),
        ("model.matching=true", "Give 64 to 512"),
        ("loss.mask_teacher=matching", "needs config.model.matching"),
        ("model.contexts=3", "leaves no frame as a target"),
    ],
)
def test_a_bad_config_is_refused_and_nothing_changes(arguments, run, refusal, override, said):
    before = snapshot(run)
    assert said in refusal(*arguments, "--workdir", run, f"--config.{override}")
    assert snapshot(run) == before


def test_the_files_of_a_reconstruction_render_what_the_model_does(run, tmp_path, printed):
    video, out = write_video(tmp_path / "é 'a'.MKV", 5, seed=0), tmp_path / "new" / "out"
    printed("reconstruct", video, "--model", run, "--out", out)
    assert [x.name for x in out.parent.iterdir()] == ["out"]
    cameras = json.loads((out / "transforms.json").read_text())
    assert [x["time"] for x in cameras["frames"]] == [0, 0.5, 1, 1.5, 2]
    last = cameras["frames"][4]
    assert Image.open(out / last["file_path"]).size == (cameras["w"], cameras["h"]) == (32, 32)

    gaussians, camera = read_ply(out / "gaussians" / "000004.ply"), read_camera(cameras, 4)
    model = trained.load(run)
    frames = np.array([model.framing(x) for x in iter_frames(video, 2, None)])
    scene, (_, window) = model.infer(frames[2:]), windows.join(model, frames)
    pose = geometry.poses_of(scene.cameras)[2]
    expected = model.render(scene, 2, pose)
    project = jax.jit(lambda *x: rasteriser.project(*x, 16, 16))
    own = jax.tree.map(lambda x: x[2], scene.gaussians)
    splats = project(own, geometry.camera_of(pose, float(scene.cameras.focal[0])))
    in_world = splats._replace(values=splats.values.at[:, 4].multiply(window.scale))
    chex.assert_trees_all_close(project(gaussians, camera), in_world, rtol=1e-5, atol=2e-5)
    # The files are in the world's axes, where two depths that all but tie may round the other way.
    with mock.patch.object(rasteriser, "front_to_back") as order:
        order.return_value = front_to_back(splats)
        found = jax.jit(lambda *x: Rasteriser(16, 16, 4, 512)(*x))(gaussians, camera)
    np.testing.assert_allclose(found.colour, expected.colour, atol=0.005)
    np.testing.assert_allclose(np.load(out / "depth" / "000004.npy"), found.depth, rtol=1e-3)
    np.testing.assert_allclose(
        Image.open(out / "masks/000004.png"), 255 * scene.masks[2], atol=0.51
    )
    with av.open(out / "novel_views.mp4") as container:
        assert len(list(container.decode(video=0))) == 5
    assert all(np.ptp(np.asarray(Image.open(out / x))) for x in ("grid.png", "trajectory.png"))


def test_slow_photos_are_not_repeated_and_fill_the_shells_folder(
    run, tmp_path, monkeypatch, capsys
):
    for name in ("photos", "here"):
        (tmp_path / name).mkdir()
    for n in range(3):
        Image.new("RGB", (20, 20), (80 * n, 0, 0)).save(tmp_path / "photos" / f"{n}.png")
    monkeypatch.chdir(tmp_path / "here")
    command = ["reconstruct", "../photos", f"--model={run}", "--source-fps=1"]
    assert main([*command, "--out=."]) == 0
    assert len([*Path("gaussians").iterdir()]) == 3 and len([*Path().iterdir()]) == 9
    assert "repeat" not in capsys.readouterr().err
    assert main([*command, "--out=../fast", "--fps=2"]) == 0
    assert "2 frames repeat" in capsys.readouterr().err


def test_a_terminated_reconstruction_leaves_nothing(run, tmp_path, monkeypatch):
    video = write_video(tmp_path / "a.mkv", 3, seed=0)
    monkeypatch.setattr(
        reconstruction, "write_scene", lambda *_: signal.raise_signal(signal.SIGTERM)
    )
    assert main(["reconstruct", str(video), f"--model={run}", f"--out={tmp_path}/out"]) == 130
    assert list(tmp_path.iterdir()) == [video]


def test_test_time_training_lowers_the_videos_loss_and_leaves_the_run(
    run, tmp_path, monkeypatch, capsys
):
    copy, rows = shutil.copytree(run, tmp_path / "run"), []
    record = json.loads((copy / "run.json").read_text())
    record["config"]["stages"]["unrendered"] = 1.0
    (copy / "run.json").write_text(json.dumps(record))
    monkeypatch.setattr(Metrics, "write", lambda self, step, row: rows.append(row))
    video, before = write_video(tmp_path / "a.mkv", 3, seed=0), snapshot(copy)
    for steps in (0, 300):  # After fewer, a batch's noise can hide the gain.
        options = [f"--model={copy}", f"--out={tmp_path}/{steps}", f"--adapt-steps={steps}"]
        assert main(["reconstruct", str(video), *options]) == 0
    assert rows[-1]["reprojection"] < 0.3 * rows[0]["reprojection"] and snapshot(copy) == before
    assert len({(tmp_path / x / "transforms.json").read_text() for x in ("0", "300")}) == 2
    assert "stopped before it drew Gaussians" in capsys.readouterr().err


def test_reconstruct_names_bad_input_and_writes_nothing(run, first_stage, tmp_path, refusal):
    (page := tmp_path / "page.mp4").write_text("<html>")
    good, short = (write_video(tmp_path / f"{n}.mkv", n, seed=0) for n in (2, 1))
    before, out = snapshot(tmp_path), tmp_path / "out"
    for said, video, *more in [
        ("page.mp4", page),
        ("has 1 of the 2 frames", short),
        ("has 2 of the 3 frames", good, "--adapt-steps=1"),
        ("fps is 0", good, "--fps=0"),
        ("no checkpoint of stage 2", good, "--model", first_stage),
        ("is not empty", good, "--out", tmp_path),
        ("Not a directory", good, "--out", page),
    ]:
        assert said in refusal("reconstruct", video, "--model", run, "--out", out, *more)
    assert "a run of scr4tch, not of sdm" in refusal("embed", good, "--model", run, "--out", out)
    assert snapshot(tmp_path) == before and not out.exists()


def test_every_score_has_a_baseline_and_names_stay_text(arguments, run, tmp_path, printed, refusal):
    write_posed(tmp_path / "sets" / "<b>desk", "NeRF")
    command = ["probe", *arguments, "--workdir", run]
    said = printed(*command, f"--config.evaluation.posed={tmp_path}/sets")
    rows = json.loads((run / "scores.json").read_text())["scores"]
    assert all(
        x["baselines"] and np.isfinite([x["value"], *x["baselines"].values()]).all() for x in rows
    )
    metrics = {x["metric"] for x in rows}
    assert metrics > {"RRA@5", "RTA@30", "relative focal error", "trajectory error", "PSNR", "SSIM"}
    assert metrics > {"mask IoU", "probe IoU", "leak, l = 2", "change of static pixels"}
    assert next(x["value"] for x in rows if x["metric"] == "leak, l = 2") != 0
    page = (run / "report.html").read_text()
    assert "sets/<b>desk: cameras" in said and "&lt;b&gt;desk" in page and "<run>" not in page
    assert "holds no posed sequence" in refusal(*command, "--config.evaluation.posed=nowhere")
    assert "config.evaluation.davis: x is not" in refusal(*command, "--config.evaluation.davis=x")


def test_davis_is_scored(run, samples):
    model = trained.load(run)
    model.params["mask_out"]["bias"] += 100  # Every pixel moves.
    iou, _, recall, *_ = real.davis(model, masked.read_davis(str(samples / "masks")), 2).scores
    assert 0.03 < iou.value == iou.baselines["all moving"] < 0.3 and recall.value == 1


def test_its_tokens_are_probed_beside_sdms(run, smoke_run, printed):
    sdm = smoke_run.arguments
    options = {"probe.scr4tch": run, "probe.tasks": "synthetic_camera", "probe.frames": 3}
    said = printed("probe", *sdm, *flags(options))
    assert all(x in said for x in ("primary", "scr4tch_camera", "scr4tch_motion"))
    assert "Scr4tch, motion tokens" in (smoke_run.work / "report.html").read_text()


def test_plan_and_profile_count_the_same_passes(arguments, run, printed):
    plan = json.loads(printed("plan", *arguments, "--json"))
    stages = json.loads(printed("profile", *arguments, "--workdir", run, "--json"))["stages"]
    passes = {"bootstrap", "latent render", "gaussian pass", "deformation", "rasteriser"}
    for name in passes:
        assert stages[name]["flops_per_clip"] == plan["flops_by_stage"][name] > 0
        assert stages[name]["seconds"] > 0
    assert plan["feeds"].keys() == {plan["recommended_feed"]} == {"frames"}


def test_the_step_and_both_renderers_are_timed(printed, refusal, monkeypatch):
    monkeypatch.setattr(bench_scr4tch, "SIDES", (8,))
    monkeypatch.setattr(bench_scr4tch, "Phase", [Phase.LATENT])
    monkeypatch.setattr(timing, "MIN_SECONDS", 0)
    command = ["bench", "--config=scr4tch_smoke", "--rounds=1", "--json", "--parts"]
    with on_one_device():  # The resumed run has compiled this step.
        found = json.loads(printed(*command, "step", "rasteriser"))
    dense, tiled = found["rasteriser"]
    assert dense["gaussians"] == 128 and tiled["difference"] < 1e-5 and tiled["overflow"] == 0
    assert all(x in bench_scr4tch.as_text(found) for x in ("latent", "tiled, 128 Gaussians"))
    assert "Scr4tch has step and rasteriser" in refusal(*command, "pipeline")
