import shutil

import pytest

from sdm_jax.data.sources import masked
from sdm_jax.errors import UserError
from tests.downloads import resave, write, write_youtube_vos


@pytest.mark.parametrize("given", ["", "2019/train"])
def test_train_is_found_and_two_fps_is_every_third_image(tmp_path, given):
    root = write_youtube_vos(tmp_path / "2019", {"003234408d": 1})
    shutil.copytree(root / "train", root / "valid")
    (root / "train_all_frames/JPEGImages").mkdir(parents=True)
    resave(root / "train/meta.json")
    (video,) = masked.read_youtube_vos(tmp_path / given)
    assert video.images == root / "train/JPEGImages/003234408d"
    assert video.footage().pick(2.0) == [10, 25, 40, 55, 70]


def test_two_releases_are_refused(tmp_path):
    for year in ("2018", "2019"):
        write_youtube_vos(tmp_path / year, dict(a=1), range(2))
    with pytest.raises(UserError, match="could be .*2018.* or .*2019"):
        masked.read_youtube_vos(tmp_path)


def test_another_file_as_meta_is_refused(tmp_path):
    write(write_youtube_vos(tmp_path, dict(a=1), range(2)) / "train/meta.json", dict(videos=[]))
    with pytest.raises(UserError, match='meta.json: has no table of "videos"'):
        masked.read_youtube_vos(tmp_path)
