import numpy as np
import pytest
from PIL import Image

import sdm_jax
from sdm_jax.video.cuts import MarkedVideo
from tests.helpers import write_frames
from tests.pictures import clouds, filmed


def two_shots(first, second, step=0.04):
    """Two pans, over the photograph and over its negative."""
    size = (64, 48)
    return [
        *filmed(step, frames=first, size=size),
        *255 - filmed(0, step, frames=second, size=size),
    ]


@pytest.mark.parametrize(("rate", "first"), [(2, 5), (12, 13), (12, 14), (12, 15), (50, 58)])
def test_the_first_frame_from_after_a_cut_is_marked_with_its_time(tmp_path, rate, first):
    frames = two_shots(first, first)
    path = write_frames(tmp_path / "a.mkv", frames, rate)
    video = MarkedVideo(path, 3, None)
    picked, cuts = zip(*video, strict=True)
    np.testing.assert_array_equal(picked, sdm_jax.read_video(path, 3, None)[0])
    before = sum(any(np.array_equal(x, y) for y in frames[:first]) for x in picked)
    assert [i for i, cut in enumerate(cuts) if cut is not None] == [before]
    assert cuts[before] == pytest.approx(first / rate, abs=1e-3)
    assert video.seconds == pytest.approx(2 * first / rate, abs=2e-3)


def test_a_folder_of_images_has_cuts_too_and_a_fast_pan_has_none(tmp_path):
    for t, frame in enumerate(two_shots(6, 6)):
        Image.fromarray(frame).save(tmp_path / f"{t}.png")
    assert [x.cut for x in MarkedVideo(tmp_path, 3, 8, source_fps=6) if x.cut] == [1]
    fast = write_frames(tmp_path / "a.mkv", filmed(0.3, frames=12, size=(64, 48)), 6)
    assert not any(x.cut for x in MarkedVideo(fast, 3, 8))


def test_held_pictures_are_no_cuts_but_a_change_after_a_freeze_is(tmp_path):
    pan = filmed(0.3, frames=12, size=(64, 48))
    video = MarkedVideo(write_frames(tmp_path / "threes.mkv", pan.repeat(3, axis=0), 30), 3, 8)
    assert len(list(video)) == 4 and video.cuts == []
    slides = np.array([pan[5], 255 - pan[5], pan[5]]).repeat([30, 30, 4], axis=0)
    video = MarkedVideo(write_frames(tmp_path / "slides.mkv", slides, 30), 3, 8)
    assert [x.cut for x in video if x.cut] == video.cuts == [1, 2]


def test_a_damaged_image_that_is_never_picked_is_no_error(tmp_path):
    for t, frame in enumerate(filmed(frames=7, size=(64, 48))):
        Image.fromarray(frame).save(tmp_path / f"{t}.png")
    (tmp_path / "1.png").write_bytes(b"cut")
    assert len(list(MarkedVideo(tmp_path, 2, 8, source_fps=6))) == 3


@pytest.mark.parametrize("edit", ["dissolve", "wipe", "fade", "dim cut", "flash", "light", "none"])
def test_an_edit_is_found_and_its_frames_belong_to_no_shot(tmp_path, edit):
    first = filmed(0.005, frames=48, size=(160, 90))
    second = (128 + 50 * clouds(160)[:90, :, None]).clip(0, 255)
    time, x = np.arange(48)[:, None, None, None] / 12, np.linspace(0, 1, 160)[:, None]
    mix = (time - 1.5).clip(0, 1)
    frames = {
        "dissolve": first * (1 - mix) + second * mix,
        "wipe": np.where(x < mix, second, first),
        "fade": np.where(time < 2, first, second) * np.abs(2 * mix - 1),
        "dim cut": 40 + np.where(time < 2, first, second) / 10,
        "flash": np.where(np.abs(time - 2) < 0.1, 255, first),
        "light": first * (0.6 + 0.4 * np.sin(6 * time + 5 * x + [0, 2, 4])),
        "none": first,
    }[edit]
    video = MarkedVideo(write_frames(tmp_path / "a.mkv", frames.astype(np.uint8), 12), 6, 8)
    marked = {t for t, x in enumerate(video) if x.cut is not None}
    if edit in ("flash", "light", "none"):
        assert not marked and not video.cuts
    else:
        assert video.cuts == pytest.approx([2], abs=0.25)
        assert (
            marked == {12} if edit == "dim cut" else {11, 12, 13, 14} <= marked <= {*range(8, 18)}
        )


def test_a_long_blank_parts_shots_and_holds_no_frames_back(tmp_path):
    pan = filmed(0.01, frames=6, size=(64, 48))
    frames = [*0 * pan, *pan, *(0 * pan).repeat(20, axis=0), *pan]
    video = MarkedVideo(write_frames(tmp_path / "a.mkv", frames, 6), 3, 8)
    assert max(video.seconds - t / 3 for t, _ in enumerate(video)) < 5
    assert video.cuts == [22]
