import dataclasses
import errno
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from sdm_jax.errors import UserError
from sdm_jax.scenes import folders
from sdm_jax.scenes.folders import Clips
from sdm_jax.scenes.synthetic import recipe
from sdm_jax.scenes.synthetic.raycast import render_clip


@pytest.fixture
def clips(tmp_path):
    return Clips(tmp_path / "a", "train", count=8, frames=3, size=112, fps=2.0)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    whole = Clips(tmp_path_factory.mktemp("unbroken"), "train", 8, 3, 112, 2.0)
    whole.render()
    return contents(whole)


def contents(clips):
    files = (path for path in clips.folder.rglob("*") if path.is_file())
    return {path.relative_to(clips.folder): path.read_bytes() for path in files}


def refusal(call, *arguments):
    with pytest.raises(UserError) as caught:
        call(*arguments)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_file_holds_what_was_rendered(clips):
    assert clips.render() == 8
    for index in range(4):
        read, drawn = clips.read(index), render_clip("train", index, 3, 112, 2.0)
        for name in ("frames", "mask", "camera_to_world", "intrinsics", "object_positions"):
            np.testing.assert_array_equal(getattr(read, name), getattr(drawn, name), strict=True)
        np.testing.assert_allclose(read.depth, drawn.depth, rtol=5e-4, strict=True)
        assert read.label is drawn.label is recipe.label_of("train", index)
        np.testing.assert_array_equal(clips.read_frames(index), drawn.frames, strict=True)
        with np.load(clips.path(index)) as plain:
            np.testing.assert_array_equal(plain["frames"], drawn.frames)


def test_a_larger_count_adds_clips_and_leaves_the_old_ones(clips, unbroken):
    assert dataclasses.replace(clips, count=3).render() == 3
    first = clips.path(0).stat()
    assert clips.missing() == [3, 4, 5, 6, 7]
    assert (clips.render(), clips.render(), clips.missing()) == (5, 0, [])
    assert clips.path(0).stat().st_ino == first.st_ino
    assert contents(clips) == unbroken


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space"), UserError)],
)
def test_a_write_that_stops_halfway_leaves_no_clip(clips, unbroken, monkeypatch, failure, raised):
    write = Path.write_bytes

    def stop_in_clip_5(path, content):
        if clips.path(5).name in path.name:
            write(path, content[:100])
            assert 5 in clips.missing()  # As a killed process would leave it.
            raise failure
        write(path, content)

    with monkeypatch.context() as patch, pytest.raises(raised):
        patch.setattr(Path, "write_bytes", stop_in_clip_5)
        clips.render()
    assert clips.render() == 3
    assert contents(clips) == unbroken


def test_workers_share_the_clips(clips, unbroken):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(clips.render, range(3), [3] * 3)) == [3, 3, 2]
    assert contents(clips) == unbroken


def test_workers_may_overlap(clips, unbroken):
    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(clips.render, [0] * 3)) >= 8
    assert contents(clips) == unbroken


def test_missing_looks_in_every_subfolder(clips, monkeypatch):
    monkeypatch.setattr(folders, "FILES_PER_FOLDER", 3)
    clips.render()
    assert [len(list(folder.iterdir())) for folder in sorted(clips.folder.glob("0*"))] == [3, 3, 2]
    for index in (2, 3, 7):
        clips.path(index).unlink()
    assert clips.missing() == [2, 3, 7]
    assert "not rendered yet" in refusal(clips.read, 7)


def test_settings_that_change_a_clip_change_its_folder(clips):
    for change in (dict(split="test"), dict(frames=4), dict(size=32), dict(fps=2.0000001)):
        assert dataclasses.replace(clips, **change).folder != clips.folder
    assert dataclasses.replace(clips, count=99, fps=2).folder == clips.folder


def test_damage_is_reported_or_harmless_wherever_it_is(clips):
    dataclasses.replace(clips, count=1).render()
    path, frames = clips.path(0), clips.read_frames(0)
    whole = path.read_bytes()
    for length in (0, 10, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        for read in (clips.read, clips.read_frames):
            assert refusal(read, 0).startswith(f"{path}: is cut short or damaged. Delete it")
    refused = 0
    for place in (*range(60), *range(60, len(whole), 997), *range(-450, 0)):
        damaged = bytearray(whole)
        damaged[place] ^= 0x0C
        path.write_bytes(damaged)
        try:
            np.testing.assert_array_equal(clips.read(0).frames, frames)
        except UserError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        (json.dumps(dict(format=1, recipe=recipe.VERSION + 1)), "with recipe 2, not 1"),
        (json.dumps(dict(format=0, recipe=recipe.VERSION)), "with format 0, not 1"),
        ('{"form', "damaged manifest"),
        (None, "no manifest"),
    ],
)
def test_a_folder_of_another_or_unknown_recipe_is_refused(clips, manifest, cause):
    dataclasses.replace(clips, count=1).render()
    (clips.folder / "manifest.json").unlink()
    if manifest:
        (clips.folder / "manifest.json").write_text(manifest)
    before = contents(clips)
    for call in ((clips.missing,), (clips.render,), (clips.read, 0), (clips.read_frames, 0)):
        message = refusal(*call)
        assert message.startswith(str(clips.folder)) and cause in message
    assert contents(clips) == before


def test_a_bad_root_is_named(clips):
    clips.root.write_text("a file")
    assert "data.root" in refusal(clips.render)
