import shutil
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest

from sdm_jax.config import load_config
from sdm_jax.data import extract, mix, prepare, stored_cuts
from sdm_jax.errors import UserError
from sdm_jax.main import main
from sdm_jax.scr4tch.parts import Schedule
from sdm_jax.scr4tch.run import Scr4tchRun
from sdm_jax.scr4tch.task import Scr4tchTask
from sdm_jax.training import loop, run, sharding
from sdm_jax.video.cuts import MarkedVideo
from tests.helpers import flags, own_videos, prepared, snapshot, write_frames

# These are the lengths of each video's shots, in frames at 2 fps.
SHOTS = {"a": [4, 2, 7], "b": [9], "c": [3, 6], "d": [5, 5], "e": [7, 3], "f": [6, 4]}
CUTS = {0: [4, 6], 2: [3], 3: [5], 4: [7], 5: [6]}
OFF = {"data.skip_cuts": False}


@pytest.fixture
def overrides(tmp_path):
    rng = np.random.default_rng(0)
    for name, lengths in SHOTS.items():
        frames = []
        for length in lengths:
            image = rng.integers(0, 256, (16, 16, 3), np.uint8).repeat(2, axis=0).repeat(2, axis=1)
            frames += [np.roll(image, t // 4, axis=1) for t in range(4 * length)]
        write_frames(tmp_path / "videos" / f"{name}.mkv", frames, rate=8)
    return own_videos(tmp_path)


def shot_of_each_frame(video):
    lengths = list(SHOTS.values())[video]
    return np.repeat(np.arange(len(lengths)), lengths)


def stream_of(table, frames):
    cuts = {table: stored_cuts.of_table(table)}
    return mix.make_streams({table: Fraction(1)}, (0, 0, 1), frames, cuts)[0]


@pytest.mark.parametrize("frames", [3, 6])
def test_the_clips_are_exactly_those_that_lie_within_a_shot(overrides, frames, monkeypatch):
    monkeypatch.setattr(
        "sdm_jax.data.sources.folder.MarkedVideo", read := mock.Mock(wraps=MarkedVideo)
    )
    table = prepared(overrides)[1].table("videos")
    assert read.call_count == len(SHOTS)  # Cuts are found in the pass that extracts.
    assert stored_cuts.of_table(table) == CUTS
    whole = {
        (video, start)
        for video, shots in enumerate(map(shot_of_each_frame, range(len(SHOTS))))
        for start in range(len(shots) - frames + 1)
        if shots[start] == shots[start + frames - 1]
    }
    stream = stream_of(table, frames)
    sampler = mix.Sampler([stream], 8, frames, seed=0)
    drawn = {sampler.window(step, slot)[1:3] for step in range(25) for slot in range(8)}
    assert drawn == {clip for clip in whole if not table.held_out[clip[0]]}
    held_out = {window[1:3] for window in mix.held_out_windows(stream, frames, 100)}
    fitting = [n // frames for v, x in enumerate(SHOTS.values()) if table.held_out[v] for n in x]
    assert held_out <= whole and len(held_out) == sum(fitting) > 0
    with pytest.raises(UserError, match="has 10 frames at 2 fps without a cut"):
        stream_of(table, 10)


def test_an_older_store_gains_cuts_without_being_encoded_again(overrides, monkeypatch):
    folder = prepared(overrides | OFF)[1].folder
    before = snapshot(folder / "videos" / "shards")
    assert not (folder / "videos" / "cuts").exists()
    monkeypatch.setattr(extract, "_encode_apart", None)
    for worker in range(2):
        options = [*flags(overrides), "--workers=2", f"--worker={worker}"]
        assert main(["extract", "--config=smoke", *options]) == 0
    complete = snapshot(folder)
    assert stored_cuts.of_table(prepared(overrides)[1].table("videos")) == CUTS
    assert snapshot(folder) == complete and snapshot(folder / "videos" / "shards") == before

    path = next((folder / "videos" / "cuts").iterdir())
    for content, cause in {'{"format": 2}': "format 2 is newer", "{": "is damaged"}.items():
        path.write_text(content)
        with pytest.raises(UserError, match=cause):
            prepared(overrides)
    path.unlink()
    assert stored_cuts.of_table(prepared(overrides)[1].table("videos")) == CUTS


def test_a_run_avoids_cuts_and_resumes_on_the_same_clips(overrides, tmp_path, refusal, monkeypatch):
    work, clips = tmp_path / "work", []

    def train(task, *_):
        clips.append([task.sampler.window(step, 0)[1:3] for step in range(60)])
        (work / "metrics.jsonl").write_text("{}")  # The run has now begun.

    monkeypatch.setattr(loop, "train", train)
    run.train(config := load_config("smoke", overrides), work)
    assert all(np.ptp(shot_of_each_frame(video)[t : t + 3]) == 0 for video, t in clips[0])
    command = ["--config=smoke", *flags(overrides), f"--workdir={work}"]
    assert "data.skip_cuts=True, not False" in refusal(*command, *flags(OFF))
    shutil.rmtree(folder := tmp_path / "data" / "features" / "videos" / "cuts")
    run.train(config, work)
    assert clips[1] == clips[0]
    [path] = folder.iterdir()
    path.write_text(path.read_text().replace("[4, 6]", "[4]"))
    assert "have changed since this run began" in refusal(*command)


def test_scr4tch_spaces_its_frames_within_one_shot(overrides):
    config = load_config("scr4tch_smoke", overrides | {"features.fps": 2.0})
    table = prepare.prepare(config, Scr4tchRun(config).sources(), None).table("videos")
    assert stored_cuts.of_table(table) == CUTS
    mesh = sharding.make_mesh(1, config.batch_size, 1)
    streams = [stream_of(table, config.data.frames)]
    task = Scr4tchTask(config, streams, mesh, Schedule(50, 25, 0.0, (4, 4)))
    for step in range(50):
        (_, video, start, gap), _ = task._choose(step, 0)
        assert len({shot_of_each_frame(video)[start + gap * t] for t in range(3)}) == 1
