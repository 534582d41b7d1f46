from pathlib import Path

import numpy as np
import pytest

import sdm_jax
from sdm_jax.main import main
from tests.helpers import figures, write_video


def test_a_third_token_trains_probes_and_embeds_but_is_not_exported(
    smoke_run, tmp_path, monkeypatch, refusal
):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    work = tmp_path / "three"
    config = [*smoke_run.arguments, "--config.model.variant=third_token:ThreeTokens"]
    assert main([*config, f"--workdir={work}"]) == 0
    first, *_, last = figures(work)
    assert last["held_out_loss"] < first["held_out_loss"]
    probe = ["--config.probe.tasks=synthetic_object", "--config.probe.frames=3"]
    assert main(["probe", *smoke_run.arguments[::2], *probe, f"--workdir={work}"]) == 0

    video = write_video(tmp_path / "a.mkv", 4, seed=0)
    assert (
        main(["embed", str(video), f"--model={work}", f"--out={tmp_path}/out", "--no-plots"]) == 0
    )
    primary, residual = sdm_jax.load(work).encode(video)
    assert primary.shape == (3, 32) and residual.shape == (3, 64)
    assert not np.allclose(*np.hsplit(residual, 2))
    assert "ThreeTokens exists only in JAX" in refusal(
        "export", f"--model={work}", f"--out={work}/x"
    )


@pytest.mark.parametrize(
    ("name", "cause"), [("absent:Model", "cannot import"), ("pathlib:Path", "is no subclass")]
)
def test_a_variant_that_is_no_model_is_refused(refusal, name, cause):
    assert cause in refusal("plan", "--config=smoke", f"--config.model.variant={name}")
