import shutil

import pytest
from PIL import Image

from sdm_jax.data.sources import masked
from sdm_jax.errors import UserError
from tests.downloads import resave, write, write_davis, write_youtube_vos


@pytest.fixture
def top(tmp_path):
    return write_davis(tmp_path, dict(bear=1, boat=1), {"car-turn": 1}) / "DAVIS"


@pytest.mark.parametrize("size", ["480p", "Full-Resolution"])
def test_val_is_the_test_split(tmp_path, size):
    write_davis(tmp_path / "DAVIS-2017-trainval", dict(bear=1), dict(cows=1), size)
    videos = masked.read_davis(tmp_path)
    assert {video.name: video.test for video in videos} == dict(bear=False, cows=True)
    assert videos[0].footage().pick(2.0) == [0, 12, 24, 36, 48]


def test_lists_saved_again_read_the_same(top):
    before = masked.read_davis(top)
    for path in top.glob("ImageSets/2017/*.txt"):
        resave(path, lambda text: text.title().replace("\n", " \n"))
    assert masked.read_davis(top) == before


@pytest.mark.parametrize(
    ("text", "said"), [("bear", "both list bear"), ("a,b", "one sequence name"), ("", "one sequ")]
)
def test_bad_lists_are_refused(top, text, said):
    write(top / "ImageSets/2017/val.txt", text)
    with pytest.raises(UserError, match=said):
        masked.read_davis(top)


def test_davis_2016_is_refused(top):
    (top / "ImageSets/2017").rename(top / "ImageSets/480p")
    with pytest.raises(UserError, match="is DAVIS 2016.*Download DAVIS 2017"):
        masked.read_davis(top)


def test_a_mask_without_a_palette_is_refused(top):
    path = top / "Annotations/480p/bear/00000.png"
    Image.new("L", (8, 8), 255).save(path)
    with pytest.raises(UserError, match="00000.png: has no palette"):
        masked.read_davis(top)[0].mask(path)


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
