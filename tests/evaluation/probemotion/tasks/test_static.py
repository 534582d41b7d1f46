import shutil

import numpy as np
import pytest
from PIL import Image

from sdm_jax.data.sources import masked
from sdm_jax.data.sources.masked import MaskedVideo
from sdm_jax.data.sources.source import Notes
from sdm_jax.errors import AbsentError, UserError
from sdm_jax.evaluation.probemotion.tasks import static
from sdm_jax.evaluation.probemotion.tasks.static import displacement, measure, static_windows
from tests.downloads import configured, note, write_davis, write_masked, write_youtube_vos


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


def run(video, cameras=None):
    notes = Notes("set")
    return static_windows(video, 2.0, cameras, notes), notes.lines()


def made(folder, **options):
    """Five frames, with the square's left side at 0, 3, 12, 27 and 48."""
    write_masked(folder / "images", folder / "masks", range(0, 60, 12), **options)
    return MaskedVideo("a", folder / "images", folder / "masks", 24, False)


@pytest.mark.parametrize("pan", [0, 2])
def test_targets_belong_to_the_last_pair(tmp_path, pan):
    targets, notes = run(made(tmp_path, pan=pan))
    np.testing.assert_equal(targets, {3: [15 / 128, 0], 4: [21 / 128, 0]})
    assert not notes


@pytest.mark.parametrize(
    ("options", "cause"), [(dict(pan=6), "a static camera"), (dict(speed=0), "moving object")]
)
def test_a_video_without_a_window_is_named(tmp_path, options, cause):
    targets, notes = run(made(tmp_path, **options))
    assert not targets and note(notes, cause).endswith("(1): a")


def test_a_missing_mask_or_image_costs_only_its_windows(tmp_path):
    video = made(tmp_path)
    (tmp_path / "masks/00000.png").unlink()
    targets, notes = run(video)
    assert list(targets) == [4] and note(notes, "without a mask").endswith("(1): a/00000")
    (tmp_path / "images/00024.jpg").unlink()
    targets, notes = run(video)
    assert not targets and note(notes, "missing images").endswith("(1): a")


def test_given_cameras_decide_and_every_step_counts(tmp_path):
    video, cameras = made(tmp_path, pan=6), {n: np.eye(4)[:3] for n in range(0, 60, 12)}
    cameras[0][2, 3] = 0.049
    assert list(run(video, cameras)[0]) == [3, 4]
    cameras[0][2, 3] = 0.051
    assert list(run(video, cameras)[0]) == [4]
    del cameras[48]
    targets, notes = run(video, cameras)
    assert not targets and note(notes, "lack of a camera estimate")


def test_windows_of_real_masks(samples):
    videos = {video.name: video for video in masked.read_davis(samples / "masks")}
    assert list(run(videos["dogs-jump"])[0]) == [
        3,
        4,
        5,
    ]  # The background drifts by 7 of 432 pixels.
    targets, notes = run(videos["tennis"])
    assert not targets and "tennis/00000" in note(notes, "void") and note(notes, "under 4 frames")

    targets, _ = run(videos["schoolgirls"])
    assert list(targets) == [3, 4, 5, 6]
    for last, target in targets.items():
        paths = (videos["schoolgirls"].masks / f"{12 * t:05d}.png" for t in (last - 1, last))
        earlier, later = (np.asarray(Image.open(path)) for path in paths)
        shifts = [
            (np.argwhere(later == i).mean(0) - np.argwhere(earlier == i).mean(0))[::-1] / [432, 240]
            for i in np.intersect1d(earlier, later)[1:]
        ]
        assert sum(np.allclose(shift, target) for shift in shifts) == 1


def frame(*boxes):
    """From (id, left, top, width, height), on 200 x 100 pixels."""
    mask = np.zeros((100, 200), np.uint8)
    for i, x, y, width, height in boxes:
        mask[y : y + height, x : x + width] = i
    return measure(mask)


def test_the_largest_object_that_moves_gives_its_last_step():
    still, void = (1, 150, 50, 50, 50), 255
    window = [
        frame(still, (2, x, 0, 16, 4), (7, 4 * x, 10 - x // 2, 20, 20), (void, x, 60, 40, 40))
        for x in (0, 2, 6, 12)
    ]
    assert window[0].keys() == {1, 2, 7}
    np.testing.assert_allclose(displacement(window), [24 / 200, -3 / 100])


def test_an_object_must_span_over_15_pixels_in_every_frame():
    def window(width):
        return [frame((1, 20 * t, 0, width if t == 1 else 30, 2)) for t in range(4)]

    assert displacement(window(16)) is not None
    assert displacement(window(15)) is None and displacement(window(0)) is None


def test_travel_counts_from_the_first_frame_to_the_last():
    def window(end):
        return [frame((1, x, 0, 20, 20)) for x in (0, 90, 90, end)]

    assert displacement(window(11)) is not None and displacement(window(9)) is None
