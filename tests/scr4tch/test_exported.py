import json
import shutil

import jax
import numpy as np
import pytest

from sdm_jax.errors import UserError
from sdm_jax.main import main
from sdm_jax.scr4tch import trained


def test_an_export_holds_the_same_model_and_none_of_the_users_folders(tmp_path):
    model = trained.load()
    model.config.data.videos = model.config.evaluation.footage = "/home/me/secret"
    trained.export(tmp_path / "a", model.config, model.step, model.params)
    assert main(["export", f"--model={tmp_path}/a", f"--out={tmp_path}/b"]) == 0
    again = trained.load(tmp_path / "b")
    jax.tree.map(np.testing.assert_array_equal, again.params, model.params)
    assert again.step == model.step and again.learner == model.learner
    assert "secret" not in (tmp_path / "a" / trained.ABOUT).read_text()


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda x: x.update(format=2), "Upgrade sdm-jax"),
        (lambda x: x.pop("config"), "is damaged"),
        (lambda x: x.update(checksum="0"), "does not match"),
        (lambda x: x["config"]["model"].update(width=32), "does not match"),
    ],
)
def test_a_newer_or_damaged_export_is_named(tmp_path, change, said):
    path = shutil.copytree(trained.BUILTIN_FOLDER, tmp_path / "model") / trained.ABOUT
    change(about := json.loads(path.read_text()))
    path.write_text(json.dumps(about))
    with pytest.raises(UserError, match=said):
        trained.load(path.parent)
