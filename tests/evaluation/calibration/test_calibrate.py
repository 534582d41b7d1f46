"""A short run with matching and warping, from natural scenes to readouts, and what builds on it."""

import shutil

import numpy as np
import pytest

import sdm_jax
from sdm_jax.errors import UserError
from sdm_jax.evaluation.calibration import calibrate
from sdm_jax.evaluation.calibration.examples import Examples
from sdm_jax.main import main
from sdm_jax.sdm import run_readouts
from tests.helpers import figures, flags, on_one_device, write_video, write_videos
from tests.pictures import filmed

SMALL = {
    "model.matching": True,
    "model.warping": True,
    "model.width": 20,
    "features.brightness": 4,
    "features.image_size": 64,
    "features.projection": 32,
    "loss.distance": "l1",
    "learning_rate": 1e-2,
    "batch_size": 16,
    "mesh.fsdp": 2,
    "data.mix": "world",
    "data.world.clips": 64,
    "data.world.validation_clips": 32,
    "data.world.frames": 3,
    "eval_clips": 32,
    "steps": 30,
    "eval_every": 15,
    "checkpoint_every": 15,
    "readouts.fit": True,
    "readouts.simulated": 300,
    "readouts.steps": 120,
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("matching")


def train(root, workdir, overrides=()):
    arguments = flags(SMALL | {"data.root": root / "data"} | dict(overrides))
    assert main(["--config=smoke", *arguments, f"--workdir={workdir}"]) == 0
    return workdir


@pytest.fixture(scope="module")
def run(root):
    return train(root, root / "run")


def test_a_short_run_learns_and_its_tokens_beat_shuffled_ones(run):
    first, *_, last = figures(run)
    assert last["held_out_loss"] < first["held_out_loss"]
    assert last["held_out_loss"] < 0.95 * min(last["held_out_shuffled"], last["held_out_no_change"])


def test_its_readouts_tell_a_roll_and_a_zoom_and_read_no_motion_as_none(run):
    model = sdm_jax.load(run)
    columns = {x["name"]: x["mse"] for x in model.probes["camera"].about["columns"]}
    assert columns["camera_roll_clockwise_deg"] < 0.5
    for zoom in (-0.08, 0.08):
        assert (
            zoom * model.probes["camera"](model.encode(filmed(zoom=zoom)).primary)[:, 2] > 0
        ).all()
    assert np.abs(model.probes["camera"](model.encode(filmed()).primary)).max() < 1e-3


def test_a_resumed_run_equals_an_unbroken_one_and_readouts_fit_only_their_weights(
    root, run, tmp_path
):
    copy = shutil.copytree(run, tmp_path / "copy")
    shutil.rmtree(copy / "checkpoints" / "30")
    assert not sdm_jax.load(copy).probes
    assert figures(train(root, copy)) == figures(run)
    assert sdm_jax.load(copy).digest == sdm_jax.load(run).digest and sdm_jax.load(copy).probes
    (copy / run_readouts.READOUTS).write_bytes(b"cut")
    with pytest.raises(UserError, match="readouts.safetensors: is damaged"):
        sdm_jax.load(copy)


def test_one_devices_first_loss_is_that_of_four(root, run, tmp_path):
    with on_one_device():
        alone = train(root, tmp_path, {"mesh.fsdp": 1, "steps": 1, "readouts.fit": False})
    for key in ("loss", "gradient_norm"):
        assert figures(alone)[0][key] == pytest.approx(figures(run)[0][key], rel=1e-3)


def test_fine_tuning_ends_with_a_table(run, tmp_path):
    videos = write_videos(tmp_path / "videos", [5] * 6)
    overrides = {"init_from": run, "data.root": tmp_path / "data", "data.videos": videos}
    overrides |= {"steps": 2, "readouts.clips": 16, "readouts.test_clips": 8}
    overrides |= {"readouts.simulated": 100, "readouts.steps": 10}
    assert main(["--config=finetune", *flags(overrides), f"--workdir={tmp_path / 'work'}"]) == 0
    assert main(["embed", str(videos), f"--model={tmp_path}/work", f"--out={tmp_path}/out"]) == 0
    assert len(list((tmp_path / "out").glob("*.motion.csv"))) == 6
    parent, child = map(sdm_jax.load, (run, tmp_path / "work"))
    before, after = (
        x.probes["camera"](x.encode(filmed(zoom=0.08)).primary) for x in (parent, child)
    )
    assert child.digest != parent.digest
    np.testing.assert_allclose(after[:, 2], before[:, 2], rtol=0.3)


def test_it_streams_draws_figures_plans_and_is_probed(root, run, tmp_path, capsys):
    model, frames = sdm_jax.load(run), filmed(0.01, frames=11)
    np.testing.assert_allclose(
        model.encode(frames, window=6)[1][5:], model.encode(frames[5:])[1], atol=1e-4
    )
    video = write_video(tmp_path / "a.mkv", 4, seed=0)
    assert main(["visualize", str(video), str(video), f"--model={run}", f"--out={tmp_path}"]) == 0
    assert len(list(tmp_path.glob("*.png"))) == 4
    probing = {"probe.tasks": "world_camera", "probe.world.clips": 16, "probe.world.test_clips": 8}
    arguments = ["--config=smoke", *flags(SMALL | probing | {"data.root": root / "data"})]
    assert main(["probe", *arguments, f"--workdir={run}"]) == 0
    assert main(["plan", *arguments, "--json"]) == 0
    out = capsys.readouterr().out
    assert all(x in out for x in ("world_camera", '"matching"', '"primary fit"', '"warping"'))


def test_a_linear_readout_gives_back_the_motion_that_its_tokens_hold():
    rng = np.random.default_rng(0)
    motion = rng.normal(size=(300, 6)) * [0.02, 0.02, 0.02, 2, 2, 2]  # The angles are in degrees.
    held = Examples(motion @ rng.normal(size=(6, 16)), motion)
    for of in ("camera", "object"):
        error = calibrate._linear(held, held, dict(of=of))(held.tokens) - motion
        assert (error.std(axis=0) < 0.1 * motion.std(axis=0)).all()
