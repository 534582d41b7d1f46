import numpy as np
import pytest
from PIL import Image

from sdm_jax.data.sources import masked
from sdm_jax.data.sources.masked import MaskedVideo
from sdm_jax.data.sources.source import Notes
from sdm_jax.evaluation.probemotion.tasks.static import static_windows
from tests.downloads import note, write_masked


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


def test_real_masks(samples):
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
