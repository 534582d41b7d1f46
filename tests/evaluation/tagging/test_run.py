import numpy as np
import pytest

from sdm_jax.evaluation.tagging import clips, flow, run
from tests.helpers import write_frames
from tests.models import small_model
from tests.pictures import filmed, photograph, with_mover


def test_optical_flow_finds_each_move_that_the_clips_are_said_to_make(tmp_path):
    rng = np.random.default_rng(0)
    paths = [
        clips.write(tmp_path / f"{x}.mp4", clips.film(photograph(), x, rng)[:9])
        for x in clips.MOVES
    ]
    paths.append(write_frames(tmp_path / "mover.mkv", with_mover(filmed(), 8, 0), 3))
    found = [(tags.camera, tags.objects) for ((_, tags),) in flow.tag_videos(paths, 3, 224)]
    assert found == [*((move, "still") for move in clips.MOVES), ("static", "moving")]


def test_both_taggers_are_scored_on_the_same_clips(tmp_path, monkeypatch):
    monkeypatch.setattr(clips, "WIDTH", 64)
    monkeypatch.setattr(clips, "MOVES", dict(static=(0, 0, 0), zoom_in=(0, 0, 0)))  # a wrong label
    for i, frames in enumerate([filmed(), 255 - filmed()]):
        write_frames(tmp_path / f"{i}.mkv", frames, 2)
    table = run.evaluate(small_model(), tmp_path, 2, fixed=tmp_path, baselines=True)
    expected = dict(camera=0.5, objects_still=1, fixed_static=1, fixed_moving=0, cuts=1)
    assert {key: table["optical flow"][key] for key in expected} == pytest.approx(expected)
    assert table["model"]["cuts"] == 1 and "precision_at_5" in run.as_text(table)
