import json

import pytest

from sdm_jax.commands import evaluate
from sdm_jax.errors import UserError
from sdm_jax.evaluation.footage import shots
from sdm_jax.main import main
from tests.helpers import write_frames
from tests.models import small_model
from tests.pictures import filmed, with_mover

TABLE = """video,start_s,end_s,camera,objects
joined.mkv,0,1.5,pan_right,still
joined.mkv,2,,zoom_in tilt_up,
mover.mkv,0,,static,moving
mover.mkv,0.5,,pan_left,still
"""


def test_both_taggers_are_scored_against_the_labels(tmp_path, monkeypatch, capsys):
    """The last row is wrong in every way."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(evaluate, "load", lambda _: small_model())
    joined = [*filmed(0.03, frames=6), *255 - filmed(zoom=0.04, frames=6)]
    write_frames(tmp_path / "joined.mkv", joined, 3)
    write_frames(tmp_path / "mover.mkv", with_mover(filmed(frames=4), 8, 0), 3)
    (tmp_path / "shots.csv").write_text(TABLE)
    assert main(["evaluate", "--shots=shots.csv", "--json"]) == 0
    model, flow = json.loads(capsys.readouterr().out)["scores"].values()
    expected = dict(edits_found=0.5, edits_real=1, camera=0.75, still=0.5, moving=1)
    assert {key: flow[key] for key in expected} == expected
    assert (model["edits_found"], model["edits_real"]) == (0.5, 1)


@pytest.mark.parametrize("end", ["1 234.5", "50%", "soon"])
def test_an_end_that_is_no_plain_number_is_named(end):
    with pytest.raises(UserError, match="needs a number or nothing as end_s"):
        shots._labels("shots.csv", {0.0: dict(video="a.mp4", end_s=end)})
