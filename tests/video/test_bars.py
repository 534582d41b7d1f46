import numpy as np
import pytest
from scipy import ndimage

from sdm_jax.video.bars import inside_bars, pictures_of, without_bars
from tests.pictures import clouds, filmed

PAN = filmed(0.02, frames=10, size=(160, 120))


def barred(rows, columns, mode="constant"):
    frames = np.pad(PAN, [(0, 0), (rows, rows), (columns, columns), (0, 0)], mode)
    if mode != "constant":
        frames = ndimage.gaussian_filter(frames[:, ::-1], (0, 10, 10, 0))
        frames[:, rows : rows + 120, columns : columns + 160] = PAN
    return frames


@pytest.mark.parametrize("mode", ["constant", "reflect"])
@pytest.mark.parametrize(("rows", "columns"), [(20, 0), (0, 150), (30, 40)])
def test_black_and_blurred_bars_are_cut_off_exactly(rows, columns, mode):
    np.testing.assert_array_equal(list(without_bars(barred(rows, columns, mode))), PAN)


def test_bars_may_hold_subtitles():
    frames = barred(30, 0)
    frames[:, 156:170, 20:140] = 255 * (clouds(128)[:14, :120, None] > 0)
    np.testing.assert_array_equal(list(without_bars(frames)), PAN)


def test_a_picture_without_bars_stays_whole_even_in_the_dark():
    light = np.zeros_like(PAN)
    light[:, 58:62, 78:82] = 255
    tiles = np.random.default_rng(0).integers(0, 256, (1, 8, 8, 3), np.uint8)
    for frames in (PAN, 0 * PAN, light, tiles.repeat(12, 1).repeat(12, 2), PAN[:, :1, :2]):
        np.testing.assert_array_equal(list(without_bars(frames)), frames)


def test_bars_come_and_go_with_their_shots():
    full = filmed(0.02, frames=3, size=(160, 160))
    frames = [*full, *barred(20, 0), *full]
    assert [len(x) for x in without_bars(frames)] == [160] * 3 + [120] * 10 + [160] * 3
    assert inside_bars(frames) == np.s_[0:160, 0:160]
    assert inside_bars(frames[3:-3]) == np.s_[20:140, 0:160]


def captioned(frames):
    frames, bits = frames.copy(), np.random.default_rng(0).integers(0, 2, (8, 48, 1))
    frames[:, 96:112, 8:104] = 255 * bits.repeat(2, axis=0).repeat(2, axis=1)
    return frames


def test_a_caption_is_hidden_only_while_the_picture_moves():
    pan, fixed = PAN[:3, :, :120], captioned(PAN[[0, 0, 0], :, :120])
    for frames in (pan, fixed):
        np.testing.assert_array_equal(list(pictures_of(frames, 120)), frames)
    seen = np.array(list(pictures_of(captioned(pan), 120)))
    np.testing.assert_array_equal(seen[:, :80], pan[:, :80])
    texts = np.diff(seen[:, 96:112, 8:104, 0].astype(int)).reshape(3, -1)
    assert np.abs(np.triu(np.corrcoef(texts), 1)).max() < 0.2
