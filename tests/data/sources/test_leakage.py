"""No video that tests a probe may reach a training batch, under any name."""

import shutil

import pytest

from sdm_jax.config import load_config
from sdm_jax.data import mix
from sdm_jax.data.shares import shares
from sdm_jax.data.sources import registry
from sdm_jax.errors import UserError
from sdm_jax.evaluation.probemotion import tasks
from tests import downloads
from tests.helpers import prepared, write_frames, write_video, write_videos
from tests.pictures import pan

DATASETS = ("ssv2", "dl3dv", "davis", "youtube_vos", "camerabench")
FOLDERS = ("root", "videos", "camerabench")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The five downloads, and beside them a copy of each of their videos under another name."""
    root = tmp_path_factory.mktemp("videos")
    downloads.write_ssv2(root / "ssv2")
    downloads.write_dl3dv(root / "dl3dv")
    downloads.write_davis(root / "davis", dict(bear=2, boat=3), dict(cows=8))
    downloads.write_youtube_vos(root / "youtube_vos", dict(a=8, b=7, c=2, d=3, e=6))
    labels = {f"clip{i}": [("pan-left", "pan-right")[i % 2]] for i in range(4)}
    downloads.write_camerabench(root / "camerabench", labels)
    for i, path in enumerate(sorted([*root.rglob("*.webm"), *root.rglob("*.mp4")])):
        shutil.copy(path, root / f"copy{i}.mkv")
    for i, path in enumerate(
        sorted([*root.rglob("images_8"), *root.rglob("JPEGImages/**/00*.jpg")])
    ):
        folder = path if path.is_dir() else path.parent
        if path.is_dir() or path == min(folder.iterdir()):
            shutil.copytree(folder, root / f"copies/{i}")
    return root


def first_image(video):
    """Tells videos apart by what they show, without the fingerprints that the guard relies on."""
    return next(video.frames(2.0, 8)).tobytes()


def trained_on(overrides):
    config, store = prepared(overrides)
    tables = {store.table(name): share for name, share in shares(config).items()}
    streams = mix.make_streams(tables, config.data.kinds, config.data.frames)
    sampler = mix.Sampler(streams, len(streams), config.data.frames, seed=0)
    steps = range(2 * max(map(len, tables)))  # over an epoch of every stream
    windows = [sampler.window(step, slot) for step in steps for slot in range(len(streams))]
    names = {(x.stream.table.source, x.stream.table.names[x.video]) for x in windows}
    sources = registry.training_sources(config)
    return {first_image(v) for s in sources for v in s.videos() if (s.name, v.name) in names}


def probed(config, name, side):
    task = tasks.build(name, config)
    names = {(x.source, x.video) for problem in task.problems for x in getattr(problem, side)}
    return {first_image(v) for s in task.sources for v in s.videos() if (s.name, v.name) in names}


def test_no_test_video_is_sampled_once_its_key_is_set(root, tmp_path):
    config = downloads.configured(**{key: root / key for key in DATASETS})
    tested = {name: probed(config, name, "test") for name in DATASETS}
    own = {"data.root": str(tmp_path), "data.videos": str(root), "data.source_fps": 2.0}

    before = trained_on(own | {"data.mix": "videos"})
    assert all(tested[name] & before for name in DATASETS)

    keys = {f"data.{key}": str(root / key) for key in DATASETS}
    after = trained_on(own | keys | {"data.mix": "videos:1,ssv2:1,dl3dv:1"})
    assert not any(tested[name] & after for name in DATASETS)
    assert all(probed(config, name, "train") <= after for name in ("ssv2", "dl3dv"))
    assert probed(config, "davis", "train") & after


def test_a_video_of_the_same_size_is_kept(root, tmp_path, caplog):
    content = (root / "ssv2/20bn-something-something-v2/7.webm").read_bytes()
    (tmp_path / "copy.mp4").write_bytes(content)
    (tmp_path / "other.mp4").write_bytes(content[::-1])
    config = downloads.configured(mix="videos", root=root, videos=tmp_path, ssv2=root / "ssv2")
    assert [v.name for v in registry.training_sources(config)[0].videos()] == ["other.mp4"]
    assert downloads.note(caplog.messages, "test a probe").endswith("(1): copy.mp4")


def test_a_copy_that_was_trimmed_and_encoded_again_is_left_out(tmp_path, monkeypatch):
    frames = pan(0)
    write_frames(
        downloads.write_camerabench(tmp_path / "b", dict(a=[])) / "videos/a.mp4", frames, 9
    )
    for t, frame in enumerate(frames[5:14]):
        downloads.save(tmp_path / f"mine/jpegs/{t}.jpg", frame.repeat(2, 0).repeat(2, 1))
    write_frames(tmp_path / "mine/film.mkv", pan(1) + frames[::2], 5)
    write_frames(tmp_path / "mine/cropped.mkv", [x[10:, :48].copy() for x in frames], 5)
    write_frames(tmp_path / "mine/other.mkv", pan(1), 5)
    folders = dict(zip(FOLDERS, (tmp_path / x for x in ("data", "mine", "b")), strict=True))
    config = downloads.configured(mix="videos", source_fps=5, **folders)
    for _ in range(2):
        assert [v.name for v in registry.training_sources(config)[0].videos()] == ["other.mkv"]
        monkeypatch.setattr("av.open", None)  # The answers are kept.


def test_a_preview_counts_as_its_video(tmp_path):
    downloads.write_camerabench(tmp_path, dict(a=[]))
    write_video(tmp_path / "videos_gif/a.gif", 3, seed=0)
    config = downloads.configured(mix="videos", **dict.fromkeys(FOLDERS, tmp_path))
    with pytest.raises(UserError, match="holds only videos that test a probe"):
        registry.training_sources(config)[0].videos()


def test_a_dataset_that_cannot_be_checked_stops_training(tmp_path):
    config = downloads.configured(videos=write_videos(tmp_path, [3]), davis=tmp_path / "moved")
    with pytest.raises(UserError, match="config.data.davis: .*moved is not a folder"):
        registry.training_sources(config)


def test_the_tfds_copy_of_youtube_vos_is_refused(tmp_path):
    (tmp_path / "dataset_info.json").write_text('{"name": "youtube_vis", "splits": []}')
    config = load_config("smoke", {"data.mix": "tfds", "data.tfds.folder": str(tmp_path)})
    with pytest.raises(UserError, match="test the YouTube-VOS probe"):
        registry.training_sources(config)
