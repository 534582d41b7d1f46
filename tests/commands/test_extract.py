import subprocess
import sys

import numpy as np

from sdm_jax import read_video
from sdm_jax.data import holdout, shards
from sdm_jax.data.store import Store
from sdm_jax.main import main
from tests.helpers import SDM, flags, own_videos, wait_until, with_file_limit, write_videos


def test_good_videos_are_stored_and_each_bad_one_is_named(tmp_path, capsys):
    videos = write_videos(tmp_path / "videos", [4, 5, 1])
    (videos / "empty.mp4").touch()
    (videos / "also empty.mp4").touch()
    (videos / "text.mov").write_text("not a video")
    (videos / "gone.avi").symlink_to(tmp_path / "nowhere")
    assert main(["extract", "--config=smoke", *flags(own_videos(tmp_path))]) == 2
    said = capsys.readouterr().err
    for name in ("empty.mp4", "also empty.mp4", "text.mov", "gone.avi", "02.mkv"):
        assert f"{name}: " in said
    table = Store.open(tmp_path / "data" / "features").table("videos")
    assert table.frames.tolist() == [4, 5, 1]


def test_every_real_video_gives_its_frames_or_is_called_too_short(
    samples, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(holdout, "save_looks", lambda *_: [])  # test_holdout.py looks for copies.
    overrides = own_videos(tmp_path) | {"data.videos": samples / "videos", "data.frames": 5}
    assert main(["extract", "--config=smoke", *flags(overrides)]) == 0
    said = capsys.readouterr().err
    table = Store.open(tmp_path / "data" / "features").table("videos")
    frames = dict(zip(table.names, table.frames, strict=True))
    assert len(frames) == 17 and (frames["bikes.mp4"], frames["no_duration.webm"]) == (20, 10)
    for name, count in frames.items():
        assert (f"{name}: is too short" in said) == (count < 5)
    assert table.frames[table.held_out].min() >= 5


def stored(root, source, store="features"):
    table = Store.open(root / store).table(source)
    return table.digest, [table.read(i) for i in range(len(table))]


def test_workers_at_once_store_what_one_does(tmp_path):
    write_videos(tmp_path / "videos", [4, 5, 6, 7, 8, 9])
    overrides = own_videos(tmp_path) | {"data.mix": "synthetic", "features.projection": 16}
    command = ["extract", "--config=smoke", *flags(overrides)]
    other = subprocess.Popen([*SDM, *command, "--workers=2", "--worker=1"])
    wait_until(lambda: (tmp_path / "data").exists() or other.poll() is not None)
    assert main([*command, "--workers=2", "--worker=0"]) == other.wait() == 0
    assert main([*command, "--config.data.store=alone"]) == 0
    for source in ("synthetic", "videos"):
        (digest, shared), alone = (
            stored(tmp_path / "data", source, x) for x in ("features", "alone")
        )
        assert digest == alone[0]
        for (codes, scales), expected in zip(shared, alone[1], strict=True):
            assert np.abs(codes.astype(int) - expected[0]).max() <= 1
            np.testing.assert_allclose(scales, expected[1], rtol=1e-4)


def test_a_worker_does_only_its_share_and_the_last_writes_the_index(tmp_path, capsys):
    command = ["extract", "--config=smoke", f"--config.data.root={tmp_path}", "--workers=2"]
    assert main([*command, "--worker=1"]) == 0
    done = len(shards.scan(tmp_path / "features" / "synthetic" / "shards"))
    assert 0 < done == len(list((tmp_path / "synthetic").rglob("*.npz"))) < 40
    assert f"{40 - done} videos are left to other workers" in capsys.readouterr().err
    assert not Store.open(tmp_path / "features").has("synthetic")
    assert main([*command, "--worker=0"]) == 0
    assert len(Store.open(tmp_path / "features").table("synthetic")) == 40


def test_the_frames_feed_stores_the_decoded_frames(tmp_path):
    videos = write_videos(tmp_path / "videos", [4, 70])
    assert (
        main(
            ["extract", "--config=smoke", *flags(own_videos(tmp_path)), "--config.data.feed=frames"]
        )
        == 0
    )
    _, found = stored(tmp_path / "data", "videos", "features-frames")
    for path, (frames,) in zip(sorted(videos.iterdir()), found, strict=True):
        np.testing.assert_array_equal(frames, read_video(path, size=32)[0])


KILLED = """
import os, signal, sys
from sdm_jax.data import shards
from sdm_jax.main import main
append, calls, shards.COMMIT_SECONDS = shards.Writer.append, iter(range(11)), 0
def dying(*arguments):
    append(*arguments) if next(calls, None) is not None else os.kill(os.getpid(), signal.SIGKILL)
shards.Writer.append = dying
main(sys.argv[1:])
"""


def test_a_kill_and_then_a_full_disk_lose_no_finished_video(tmp_path):
    write_videos(tmp_path / "videos", [4, 5, 60, 7])
    command = ["extract", "--config=smoke", *flags(own_videos(tmp_path) | {"data.feed": "frames"})]
    folder = tmp_path / "data" / "features-frames" / "videos" / "shards"
    assert subprocess.run([sys.executable, "-c", KILLED, *command]).returncode == -9
    finished = shards.scan(folder)
    assert len(finished) == 2

    full = subprocess.run(
        [*with_file_limit(100_000), *SDM, *command], capture_output=True, text=True
    )
    assert full.returncode == 2 and "Traceback" not in full.stderr
    assert "File too large. Check that there is room" in full.stderr

    assert main(command) == main([*command, "--config.data.store=unbroken"]) == 0
    assert finished.items() < shards.scan(folder).items()
    assert {x.stem for x in folder.iterdir()} == {x.shard for x in shards.scan(folder).values()}
    np.testing.assert_equal(
        *(stored(tmp_path / "data", "videos", f"{x}-frames") for x in ("features", "unbroken"))
    )
