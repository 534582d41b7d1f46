import logging
import runpy
import sys

import numpy as np
import pytest
from tensorboardX.record_writer import RecordWriter

from sdm_jax.config import load_config
from sdm_jax.data import tfds as package
from sdm_jax.data.tfds import reading
from sdm_jax.data.tfds.reading import FORMATS, list_records
from sdm_jax.errors import UserError
from sdm_jax.labels import Label
from tests.data.tfds.fakes import davis, example, movi, pictures, write_dataset, write_records

RECORDS = [np.random.default_rng(i).bytes(1000 + i) for i in range(3)]


def source(folder, fps=0.0):
    overrides = {"data.tfds.folder": str(folder), "data.tfds.fps": fps}
    return reading.from_config(load_config("smoke", overrides))


def picked(video):
    """Which frames a video gives at 2 fps."""
    return [round(frame[0, 0, 0] / 5) for frame in video.frames(2.0, 16)]


@pytest.mark.parametrize("file_format", FORMATS)
def test_movi_gives_labels_sides_and_frames_by_time(tmp_path, file_format):
    train = [[movi(0, object_step=0), movi(1, camera_step=0)], [movi(2)]]
    splits = dict(train=train, validation=[[movi(3)]], test=[[movi(4)]])
    videos = source(write_dataset(tmp_path, "movi_e", file_format, **splits)).videos()
    assert [(video.name, video.label, video.held_out) for video in videos] == [
        ("train/0", Label.STATIC_SCENE, False),
        ("train/1", Label.STATIC_CAMERA, False),
        ("train/2", Label.UNLABELLED, False),
        ("validation/3", Label.UNLABELLED, True),
        ("test/4", Label.UNLABELLED, True),
    ]
    assert picked(videos[1]) == [0, 6, 12, 18]
    assert [next(video.frames(2.0, 16))[0, 0, 1] for video in videos] == [0, 40, 80, 120, 160]
    assert len({video.fingerprint for video in videos}) == 5


def test_davis_is_unlabelled_at_24_fps_unless_a_rate_is_given(tmp_path):
    write_dataset(tmp_path, "davis", train=[[davis("bear", 0)]], validation=[[davis("cows", 1)]])
    bear, cows = source(tmp_path).videos()
    assert (bear.name, bear.label, bear.held_out) == ("train/bear", Label.UNLABELLED, False)
    assert (cows.held_out, picked(cows)) == (True, [0, 12, 24])
    slower = source(tmp_path, fps=16.0)
    assert picked(slower.videos()[0]) == [0, 8, 16, 24]
    assert slower.stamp != source(tmp_path).stamp
    assert slower.videos()[0].fingerprint != bear.fingerprint


def test_absent_shards_are_counted(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("sdm_jax"), "propagate", True)
    whole = source(write_dataset(tmp_path, "movi_e", train=[[movi(0)], [movi(1)]])).stamp
    (tmp_path / "movi_e-train.tfrecord-00001-of-00002").unlink()
    part = source(tmp_path)
    assert "lacks 1 of its 2 files, such as movi_e-train.tfrecord-00001-of-00002" in caplog.text
    assert [video.name for video in part.videos()] == ["train/0"]
    assert part.stamp != whole


@pytest.mark.parametrize(
    ("name", "record", "said"),
    [
        ("mnist", example(dict(image=[b"x"])), "has no images under `video`"),
        ("mine", example(dict(video=pictures(2, 0))), "config.data.tfds.fps"),
        ("davis", example(dict(video=[b"x"])), "has a frame that is no image"),
        ("davis", b"\xff\xff", "is no TFDS example"),
        ("movi_e", example({"video": [b"x"], "camera/positions": np.ones(3)}), "poses are not"),
    ],
    ids=["features", "rate", "frame", "record", "poses"],
)
def test_a_bad_record_is_named(tmp_path, name, record, said):
    write_dataset(tmp_path, name, train=[[record]])
    with pytest.raises(UserError, match=f"00000-of-00001, record 0: .*{said}"):
        picked(source(tmp_path).videos()[0])


@pytest.mark.parametrize(
    ("file", "content", "said"),
    [
        ("dataset_info.json", None, "the folder with dataset_info.json"),
        ("dataset_info.json", "[]", "describes no dataset"),
        ("dataset_info.json", '{"name": "a", "fileFormat": "parquet", "splits": []}', "parquet"),
        ("davis-train.tfrecord-00000-of-00001", None, "prepare the dataset's train split"),
        ("davis-train.tfrecord-00000-of-00001", "", "holds 0 records"),
    ],
)
def test_a_bad_folder_is_refused(tmp_path, file, content, said):
    path = write_dataset(tmp_path, "davis", train=[[davis("bear", 0)]]) / file
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(UserError, match=said):
        source(tmp_path).videos()


def test_the_folders_key_is_named():
    with pytest.raises(UserError, match="config.data.tfds.folder"):
        source("")


def test_the_extra_is_named_when_it_is_not_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(UserError, match=r"pip install '.\[tfds\]'"):
        runpy.run_path(package.__file__)


def test_another_writers_tfrecords_are_read(tmp_path):
    writer = RecordWriter(str(tmp_path / "file"))
    for record in RECORDS:
        writer.write(record)
    writer.close()
    assert [read() for read in list_records(tmp_path / "file", "tfrecord")] == RECORDS


@pytest.mark.parametrize("file_format", FORMATS)
def test_damage_to_a_record_is_found_and_spares_the_others(tmp_path, file_format):
    path = write_records(tmp_path / "file", RECORDS, file_format)
    path.write_bytes(path.read_bytes().replace(RECORDS[1][500:508], bytes(8)))
    first, second, third = list_records(path, file_format)
    assert (third(), first()) == (RECORDS[2], RECORDS[0])
    with pytest.raises(UserError, match=f"{path}: .*damaged"):
        second()


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("kept", [5, 1500])
def test_a_cut_file_is_refused(tmp_path, file_format, kept):
    path = write_records(tmp_path / "file", RECORDS, file_format)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match=f"{path}: .*cut short"):
        [read() for read in list_records(path, file_format)]
