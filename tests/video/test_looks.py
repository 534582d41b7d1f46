import numpy as np

from sdm_jax.evaluation.labels import fitting
from sdm_jax.video import looks
from tests.helpers import write_frames
from tests.pictures import filmed, pan


def units(folder, videos):
    paths = [write_frames(folder / f"{i}.mkv", x, rate=10) for i, x in enumerate(videos)]
    return fitting.related(list(map(looks.of_video, paths)), [""] * len(paths)).tolist()


def test_videos_that_share_footage_are_joined(tmp_path):
    whole = pan(0)
    mirrored = [np.ascontiguousarray(x[:, ::-1]) for x in whole[2:]]
    edits = [whole[:-1], whole[3:], whole[7:13], whole[::3], mirrored, pan(1)[:9] + whole[-4:]]
    edits.append([x[:, 8:56].copy() for x in whole])  # A square crop, and then bars
    edits.append([np.pad(x, [(8, 8), (0, 0), (0, 0)]) for x in whole])
    first, *copies, other = units(tmp_path, [whole, *edits, pan(2)])
    assert set(copies) == {first} != {other}


def test_a_common_title_a_fade_or_one_first_frame_joins_nothing(tmp_path):
    titled = [pan(99, 5) + pan(i, 5) for i in range(10)]
    fade = [np.full((48, 64, 3), level, np.uint8) for level in (0, 60, 120)]
    others = [fade + pan(98, 1) + pan(i, 5) for i in (20, 21)]
    assert len(set(units(tmp_path, titled + others))) == 12


def test_zoomed_and_off_centre_crops_are_joined(tmp_path):
    whole = filmed(right=0.02, down=0.02, frames=6, size=(160, 120))
    other = filmed(right=0.02, zoom=0.1, frames=6, size=(64, 48))[:, ::-1].copy()
    zoomed, corner, mirrored = whole[:, 12:108, 16:144], whole[2:, 36:, :112], whole[:, 6:, :23:-1]
    for crop in (zoomed, corner, mirrored):
        first, copy, last = units(tmp_path, [whole, crop.copy(), other])
        assert first == copy != last


def test_dim_pictures_are_not_taken_for_crops_of_each_other(tmp_path):
    blocks = np.random.default_rng(0).integers(0, 40, (40, 4, 4, 3), np.uint8)
    assert len(set(units(tmp_path, [[x.repeat(8, 0).repeat(8, 1)] for x in blocks]))) == 40
