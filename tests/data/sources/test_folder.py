import os

import pytest
from PIL import Image

from sdm_jax.data.sources.folder import Folder
from sdm_jax.errors import UserError
from tests.helpers import write_video
from tests.videos import animate, numbered, write


@pytest.fixture
def root(tmp_path):
    for name in ("a.MP4", "trip/b c.mkv", ".trash/c.mkv", "._a.MP4"):
        write_video(tmp_path / name, 2, seed=len(name))
    (tmp_path / "stills").mkdir()
    for name in ("a.jpg", *(f"stills/{i}.PNG" for i in range(9))):
        Image.new("RGB", (8, 8)).save(tmp_path / name)
    (tmp_path / "notes.txt").touch()
    (tmp_path / "trip" / "loop").symlink_to(tmp_path)
    return tmp_path


def test_videos_and_image_folders_are_found_at_any_depth(root):
    found = {v.name: len(list(v.frames(2.0, 8))) for v in Folder(root, source_fps=4).videos()}
    assert found == {"a.MP4": 2, "stills": 5, "trip/b c.mkv": 2}


def test_only_image_folders_depend_on_the_source_rate(root):
    pairs = zip(Folder(root, 4).videos(), Folder(root).videos(), strict=True)
    (stills,) = (b for a, b in pairs if a.fingerprint != b.fingerprint)
    with pytest.raises(UserError, match="stills: is a folder of images.*source_fps"):
        stills.frames(2.0, 8)


def test_a_raw_stream_is_read_and_stored_by_the_source_rate(tmp_path):
    write(tmp_path / "a.mjpeg", numbered(26), "mjpeg", pix_fmt="yuvj420p")
    videos = [Folder(tmp_path, rate).videos()[0] for rate in (None, 5, 10)]
    assert [len(list(video.frames(2.0, 8))) for video in videos] == [3, 11, 6]
    assert len({video.fingerprint for video in videos}) == 3


def test_animated_images_are_videos_and_still_ones_are_frames(tmp_path):
    names = ["a.apng", "b.avif", "c.webp", "d.tif", "e.png"]
    for name in names:
        animate(tmp_path / name, numbered(11))
    (tmp_path / "stills").mkdir()
    for name in ("cover.webp", "stills/0.avif", "stills/1.avif"):
        Image.new("RGB", (8, 8)).save(tmp_path / name)
    found = {v.name: len(list(v.frames(10.0, 8))) for v in Folder(tmp_path, 10).videos()}
    assert found == dict.fromkeys(names, 11) | {"stills": 2}


def test_a_pipe_or_a_folder_that_cannot_be_searched_stops_no_other_video(root, caplog):
    os.mkfifo(root / "live.mp4")
    (root / "odd").mkdir()
    (root / "odd" / "0.png").symlink_to("x" * 300)
    videos = {video.name: video for video in Folder(root, 4).videos()}
    assert videos.keys() == {"a.MP4", "odd", "stills", "trip/b c.mkv"}
    assert "live.mp4: is a pipe" in caplog.text
    with pytest.raises(UserError, match="odd"):
        list(videos["odd"].frames(2.0, 8))
