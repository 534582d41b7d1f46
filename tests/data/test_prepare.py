import contextlib
import errno
import fcntl
import os
import shutil
import socket
import time
from unittest import mock

import jax
import numpy as np
import pytest
from PIL import Image

import sdm_jax
from sdm_jax.config import load_config
from sdm_jax.data import manifest, prepare, shards
from sdm_jax.data.projection import Projection
from sdm_jax.data.sources import registry
from sdm_jax.errors import UserError
from tests.helpers import own_videos, prepared, snapshot, write_video, write_videos
from tests.videos import write

LENGTHS = [3, 40, 1, 7, 33, 5]


@pytest.fixture
def overrides(tmp_path):
    write_videos(tmp_path / "videos", LENGTHS)
    return own_videos(tmp_path)


def extract(overrides):
    config = load_config("smoke", overrides)
    return prepare.extract(config, registry.training_sources(config), prepare.open_backbone(config))


def contents(overrides):
    table = prepared(overrides)[1].table("videos")
    features = [table.read(i) for i in range(len(table))]
    return table.digest, np.concatenate([codes * scales[:, None] for codes, scales in features])


@pytest.mark.parametrize("components", [0, 16])
def test_the_store_holds_the_backbones_features(tmp_path, overrides, components):
    _, store = prepared(overrides | {"features.projection": components})
    table, backbone = store.table("videos"), sdm_jax.load_backbone("random")
    assert table.frames.tolist() == LENGTHS
    apply = jax.jit(backbone.apply)
    for i in (0, 1, 5):
        frames, _ = sdm_jax.read_video(tmp_path / "videos" / table.names[i], size=32)
        padded = np.resize(frames, (max(LENGTHS), *frames.shape[1:]))  # One program serves all.
        patches, cls = (np.asarray(x)[: len(frames)] for x in apply(backbone.params, padded))
        expected = (
            (patches - store.projection.mean) @ store.projection.matrix if components else patches
        )
        codes, scales = table.read(i)
        assert (np.abs(codes * scales[:, None] - expected) <= scales[:, None] / 2 + 1e-4).all()
        np.testing.assert_allclose(table.read_pooled(i)[0], cls, atol=1e-4)
        np.testing.assert_allclose(table.read_pooled(i)[1], patches.mean(axis=1), atol=1e-4)


def test_the_projection_never_sees_held_out_videos(tmp_path, overrides):
    _, store = prepared(overrides | {"features.projection": 16})
    table = store.table("videos")
    means = np.concatenate([table.read_pooled(i)[1] for i in np.flatnonzero(~table.held_out)])
    assert table.held_out.any()
    np.testing.assert_allclose(store.projection.mean, means.mean(axis=0), atol=1e-4)


def test_only_new_and_changed_videos_are_extracted(tmp_path, overrides):
    _, store = prepared(overrides)
    folder = store.folder / "videos" / "shards"
    before, places = snapshot(folder), shards.scan(folder)
    videos = tmp_path / "videos"
    (videos / "00.mkv").rename(videos / "renamed.MKV")
    (videos / "01.mkv").unlink()
    write_video(videos / "02.mkv", 4, seed=50)
    write_video(videos / "deeper" / "née à 10%.mkv", 6, seed=51)
    table = prepared(overrides)[1].table("videos")
    assert table.frames.tolist() == [4, 7, 33, 5, 6, 3]
    assert len(shards.scan(folder)) == len(places) + 2
    assert before.items() <= snapshot(folder).items()


def test_an_up_to_date_store_is_only_read(tmp_path, overrides, monkeypatch):
    prepared(overrides)
    monkeypatch.delattr(prepare, "_writing")
    assert len(prepared(overrides)[1].table("videos")) == len(LENGTHS)


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_a_stopped_extraction_goes_on_to_the_same_store(tmp_path, overrides, monkeypatch, fault):
    append, calls = shards.Writer.append, []

    def failing(writer, *record):
        calls.append(None)
        if len(calls) == 60:  # within the fifth video
            raise fault
        append(writer, *record)

    monkeypatch.setattr(shards, "COMMIT_SECONDS", 0)
    monkeypatch.setattr(shards.Writer, "append", failing)
    with pytest.raises((KeyboardInterrupt, UserError)):
        prepared(overrides)
    digest, features = contents(overrides)
    assert len(calls) == 60 + 33 + 5
    expected = contents(overrides | {"data.store": "unbroken"})
    assert digest == expected[0]
    np.testing.assert_array_equal(features, expected[1])


@pytest.mark.parametrize("part", ["patches", "pooled"])
def test_a_cut_shard_is_refused_until_it_is_extracted_again(tmp_path, overrides, part):
    digest, features = contents(overrides)
    (shard,) = (tmp_path / "data").rglob(f"*.{part}")
    shard.write_bytes(shard.read_bytes()[:-1])
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=f"{shard.name}: is cut short. Run `sdm extract`"):
        prepared(overrides)
    assert snapshot(tmp_path) == before
    assert extract(overrides) == []
    assert contents(overrides)[0] == digest
    np.testing.assert_array_equal(contents(overrides)[1], features)


def test_a_flipped_bit_is_never_trained_on(tmp_path, overrides):
    prepared(overrides)
    (shard,) = (tmp_path / "data").rglob("*.patches")
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)
    with pytest.raises(UserError, match=f"{shard.name}: is damaged"):
        contents(overrides)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"features.blocks": (1,)}, r"blocks \[0, 1\], but \[1\]"),
        ({"features.image_size": 16}, "image_size 32, but 16"),
        ({"features.fps": 4.0}, "fps 2.0, but 4.0"),
        ({"features.projection": 8}, "projection 0, but 8"),
        (
            {"features.backbone": "facebook/dinov2-small", "features.image_size": 28},
            "backbone random",
        ),
    ],
)
@pytest.mark.parametrize("command", [prepared, extract])
def test_a_store_of_other_features_is_refused(tmp_path, overrides, command, change, said):
    prepared(overrides)
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=f"{said}.*--config.data.store=NEW"):
        command(overrides | change)
    assert snapshot(tmp_path) == before


def test_a_copy_of_a_held_out_video_is_held_out_too(tmp_path, overrides):
    table = prepared(overrides)[1].table("videos")
    shutil.copy(tmp_path / "videos" / table.names[table.held_out][0], tmp_path / "videos" / "z.mkv")
    assert prepared(overrides)[1].table("videos").held_out[-1]


def test_rendered_clips_can_be_deleted_once_extracted(tmp_path):
    overrides = {"data.root": str(tmp_path)}
    prepared(overrides)
    shutil.rmtree(tmp_path / "synthetic")
    table = prepared(overrides)[1].table("synthetic")
    assert (len(table), table.held_out.sum()) == (40, 8)
    assert not (tmp_path / "synthetic").exists()


def test_sides_outlast_a_spell_with_another_folder(tmp_path, overrides):
    prepared(overrides)
    write_videos(tmp_path / "videos", [3] * 10, first=10)
    before = prepared(overrides)[1].table("videos").digest
    prepared(overrides | {"data.videos": str(write_videos(tmp_path / "other", [3] * 3, first=40))})
    assert prepared(overrides)[1].table("videos").digest == before


@pytest.fixture
def unshared_locks(monkeypatch):
    """Every lock is granted, as it is to two hosts that do not see each other's."""
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)


def test_a_sweep_spares_a_shard_that_is_being_written(tmp_path, unshared_locks):
    folder, record = tmp_path / "shards", dict(frames=[np.arange(5)])
    with contextlib.closing(shards.Writer(folder)) as writer:
        writer.append("0a", record)
        shards.sweep(folder)
        writer.keep("0a")
        writer.commit()
        writer.append("0b", record)
    shards.sweep(folder)
    assert list(shards.scan(folder)) == ["0a"] and len(list(folder.iterdir())) == 2


def test_another_hosts_open_shard_is_swept_only_after_a_day(tmp_path, monkeypatch, unshared_locks):
    with contextlib.closing(shards.Writer(tmp_path / "shards")) as writer:
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(socket, "gethostname", lambda: "elsewhere")
            elsewhere.setattr(os, "getpid", lambda: 2**22 + 1)  # No process here has this id.
            writer.append("0a", dict(frames=[np.arange(5)]))
        (path,) = (tmp_path / "shards").iterdir()
        for hours, kept in [(23, True), (25, False)]:
            os.utime(path, (time.time() - 3600 * hours,) * 2)
            shards.sweep(path.parent)
            assert path.exists() == kept
        writer.keep("0a")
        with pytest.raises(UserError, match="was deleted or cut while it was being written"):
            writer.commit()
    assert not list(path.parent.iterdir())


def test_a_video_that_two_hosts_stored_stays_in_both_shards(tmp_path):
    """An index may name either."""
    folder = tmp_path / "shards"
    for _ in range(2):
        with contextlib.closing(shards.Writer(folder)) as writer:
            writer.append("0a", dict(frames=[np.arange(5)]))
            writer.keep("0a")
            writer.commit()
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    shards.sweep(folder)
    assert len(list(folder.iterdir())) == 4


def test_two_hosts_that_start_a_store_use_one_projection(overrides, monkeypatch, unshared_locks):
    overrides |= {"features.projection": 16}
    expected, fit = contents(overrides | {"data.store": "alone"}), manifest.fit_projection
    config = load_config("smoke", overrides)
    job = (config, registry.training_sources(config), prepare.open_backbone(config))

    def overtaken(*arguments):
        monkeypatch.setattr(manifest, "fit_projection", fit)
        prepare.extract(*job, worker=0, workers=2)
        fitted = fit(*arguments)
        return Projection(fitted.mean, -fitted.matrix)  # This is as good a fit.

    monkeypatch.setattr(manifest, "fit_projection", overtaken)
    prepare.extract(*job, worker=1, workers=2)
    store = prepared(overrides)[1]
    alone = prepared(overrides | {"data.store": "alone"})[1]
    assert store.projection.digest == alone.projection.digest
    np.testing.assert_allclose(contents(overrides)[1], expected[1], atol=0.1)
    assert [x.name for x in store.folder.glob("*.safetensors")] == ["projection.safetensors"]


def test_a_file_system_with_no_locks_holds_a_store(overrides, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(errno.ENOLCK, "No locks")))
    assert prepared(overrides)[1].table("videos").frames.tolist() == LENGTHS


@pytest.mark.parametrize("kind", ["file", "images"])
def test_a_few_long_videos_are_a_large_job(tmp_path, monkeypatch, kind):
    frames = np.zeros((30, 32, 32, 3), np.uint8)  # At one every 10 s, a store takes about 600.
    (video := tmp_path / "videos" / "long").mkdir(parents=True)
    if kind == "file":
        write(video / "a.mkv", frames, millis=range(0, 300_000, 10_000))
    for i, frame in enumerate(frames if kind == "images" else ()):
        Image.fromarray(frame).save(video / f"{i}.png")
    monkeypatch.setattr(prepare, "SMALL_BYTES", 500 * 16 * 64)  # frames, patches and channels
    with pytest.raises(UserError, match="lacks 1 videos .* Run `sdm extract`"):
        prepared(own_videos(tmp_path) | {"data.source_fps": 0.1})
