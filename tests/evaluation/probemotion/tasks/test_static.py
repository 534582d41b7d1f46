import shutil

import numpy as np
import pytest

from sdm_jax.errors import AbsentError, UserError
from sdm_jax.evaluation.probemotion.tasks import static
from tests.downloads import configured, note, write_davis, write_youtube_vos


@pytest.fixture
def config(tmp_path):
    davis = write_davis(tmp_path / "davis", dict(bear=2, boat=4, bus=0), dict(cows=8, dog=1.5))
    return configured(davis=davis)


def test_both_tasks_share_one_filtering_and_their_training_clips(config, tmp_path):
    speeds = dict(a=8, b=7, c=2, d=3, e=6)
    config.data.youtube_vos = str(write_youtube_vos(tmp_path / "vos", speeds))
    davis = static.task(config, "davis")
    shutil.rmtree(tmp_path / "vos/train/Annotations/a")
    youtube = static.task(config, "youtube_vos")
    (ours,), (theirs,) = davis.problems, youtube.problems
    assert ours.train is theirs.train
    assert {x.source for x in ours.train} == {"davis", "youtube_vos"}
    assert [{x.source for x in p.test} for p in (ours, theirs)] == [{"davis"}, {"youtube_vos"}]
    sides = {(x.source, x.video, False) for x in ours.train}
    sides |= {(x.source, x.video, True) for x in (*ours.test, *theirs.test)}
    assert sides == {(s.name, v.name, v.held_out) for s in youtube.sources for v in s.videos()}


def test_one_set_is_enough_and_the_notes_say_what_was_done(config, tmp_path):
    shutil.rmtree(tmp_path / "davis/DAVIS/JPEGImages/480p/dog")
    task = static.task(config, "davis")
    assert note(task.notes, "trained without YouTube-VOS") and note(task.notes, "our estimate")
    assert "480p/dog: is missing" in note(task.notes, "unreadable (1)")
    assert note(task.notes, "moving object").endswith("(1): bus")
    with pytest.raises(AbsentError, match="config.data.youtube_vos: is not set.*train/meta.json"):
        static.task(config, "youtube_vos")


def test_targets_match_the_frames_that_the_source_gives(config):
    task = static.task(config, "davis")
    videos = {video.name: video for video in task.sources[0].videos()}
    for example in (*task.problems[0].train, *task.problems[0].test):
        frames = list(videos[example.video].frames(2.0, 128))[example.last - 1 : example.last + 1]
        left = [np.flatnonzero(frame[45:62].max((0, 2)) < 40).min() for frame in frames]
        assert example.target[0] * 128 == pytest.approx(left[1] - left[0], abs=1)


def test_files_of_cameras_take_the_place_of_our_estimate(config, tmp_path):
    config.probe.static_cameras = str(tmp_path / "cameras")
    with pytest.raises(UserError, match="config.probe.static_cameras: .* is not a folder"):
        static.task(config, "davis")
    (folder := tmp_path / "cameras/davis").mkdir(parents=True)
    for name, step in dict(bear=0.1, boat=0, bus=0, cows=0).items():
        cameras = np.tile(np.eye(4)[:3], (5, 1, 1))
        cameras[:, 0, 3] = step * np.arange(5)
        np.savez(folder / name, extrinsic=cameras, frames=range(0, 60, 12))
    notes = static.task(config, "davis").notes
    assert note(notes, f"chosen by the cameras in {folder}")
    assert note(notes, "a static camera").endswith("(1): bear")
    assert note(notes, "lack of a file").endswith("(1): dog")


def test_a_set_without_test_clips_is_skipped_with_the_cause(tmp_path):
    config = configured(davis=write_davis(tmp_path, dict(bear=2), dict(cows=0)))
    with pytest.raises(AbsentError, match=r"0 test clips.*moving object \(1\): cows"):
        static.task(config, "davis")


def test_real_masks(samples):
    (problem,) = static.task(configured(davis=samples / "masks"), "davis").problems
    assert [x.video for x in problem.train] == ["schoolgirls"] * 2
    assert [x.video for x in problem.test] == ["dogs-jump"] * 3
