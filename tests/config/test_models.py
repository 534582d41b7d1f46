import json

from sdm_jax.config.models import MODELS, Model
from sdm_jax.main import main
from tests.config import colour_model
from tests.helpers import figures, flags, own_videos, write_videos


def test_a_third_model_needs_only_its_package_and_one_line(tmp_path, monkeypatch, capsys, refusal):
    write_videos(tmp_path / "videos", [24] * 4)
    overrides = own_videos(tmp_path) | dict(architecture="colour", learning_rate=0.1)
    config = ["--config=scr4tch_smoke", *flags(overrides)]
    assert "'colour' is not allowed. Give sdm or scr4tch." in refusal("plan", *config)
    colour_model.install(monkeypatch)
    monkeypatch.setitem(MODELS, "colour", Model("colour"))

    assert main(["extract", *config]) == main(["render", *config]) == 0
    for steps in (3, 8):  # The second resumes.
        assert main([*config, f"--config.steps={steps}", f"--workdir={tmp_path / 'run'}"]) == 0
    first, *_, last = figures(tmp_path / "run")
    assert last["step"] == 8 and last["loss"] < first["loss"] / 2
    capsys.readouterr()
    assert main(["plan", *config, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["params"] == 3
    assert "has no evaluation" in refusal("probe", *config)
