import jax
import numpy as np
import pytest

import sdm_jax
from sdm_jax.config import load_config
from sdm_jax.main import main
from sdm_jax.scenes.synthetic.raycast import StreamedSynthetic
from sdm_jax.video.images import resize
from tests.helpers import HALF_MODEL, figures, flags, write_video
from tests.models import in_pytorch


def test_a_run_with_oblong_frames_trains_resumes_probes_and_exports(tmp_path):
    work, out = tmp_path / "work", tmp_path / "export"
    overrides = {"features.image_size": "16,32", "data.root": tmp_path / "data"} | HALF_MODEL
    run = ["--config=smoke", f"--workdir={work}", *flags(overrides)]
    assert main([*run, "--config.steps=6"]) == 0 and main(run) == 0
    first, *_, last = figures(work)
    assert last["step"] == 12 and last["held_out_loss"] < first["held_out_loss"]
    probe = ["--config.probe.tasks=synthetic_camera", "--config.probe.frames=3"]
    assert main(["probe", *run, *probe]) == 0
    assert main(["export", f"--model={work}", f"--out={out}"]) == 0

    video, model = write_video(tmp_path / "a.mkv", 4, seed=0), sdm_jax.load(out)
    assert model.model.grid == (2, 4) and model.probes.keys() == {"camera"}
    np.testing.assert_allclose(in_pytorch(out).encode(video), model.encode(video), atol=1e-4)


def test_a_streamed_scene_is_the_square_one_resized_as_a_video_would_be():
    def rendered(size):
        scenes = StreamedSynthetic.of(load_config("smoke", {"features.image_size": size}), 2)
        drawn = scenes.draw("train", 0, np.arange(2))
        return np.asarray(scenes.render("train", [drawn], jax.devices()[0])[0])

    np.testing.assert_allclose(rendered("16,32") / 1, resize(rendered(32), (16, 32)), atol=2)


@pytest.mark.parametrize(
    ("config", "size", "cause"),
    [
        ("smoke", "16,30", "30 is not a multiple"),
        ("smoke", "16,16,16", "a height and a width"),
        ("builtin", "224,392", "needs square frames"),
        ("scr4tch_smoke", "16,32", "one side"),
    ],
)
def test_a_size_that_the_model_cannot_have_is_refused(refusal, config, size, cause):
    assert cause in refusal("plan", f"--config={config}", f"--config.features.image_size={size}")
