import json

import pytest

from sdm_jax.data.holdout import assign_splits
from tests.helpers import own_videos, prepared, write_frames
from tests.pictures import pan


def keys(count):
    return [[f"{i:05d}"] for i in range(count)]


@pytest.mark.parametrize(("videos", "held"), [(1, 0), (2, 1), (4, 2), (100, 10), (9000, 256)])
def test_a_tenth_is_held_out_within_limits(videos, held):
    assert sum(assign_splits(keys(videos), {}, lambda _: True).values()) == held


def test_unusable_videos_take_no_place():
    sides = assign_splits(keys(10), {}, lambda key: key >= "00008")
    assert [key for key, held in sides.items() if held] == ["00008"]


def test_no_video_changes_sides_when_others_come():
    before = assign_splits(keys(100)[50:], {}, lambda _: True)
    after = assign_splits(keys(100), before, lambda _: True)
    assert before.items() <= after.items() and sum(after.values()) == 10


def test_a_large_group_of_copies_stays_in_training():
    sides = assign_splits([list("abcde"), ["f"]], {}, lambda _: True)
    assert [key for key, held in sides.items() if held] == ["f"]


@pytest.fixture
def sides(tmp_path):
    """Adds videos, and returns whether each in the store is held out."""

    def add(**videos):
        for name, frames in videos.items():
            write_frames(tmp_path / "videos" / f"{name}.mkv", frames, rate=4)
        table = prepared(own_videos(tmp_path) | {"data.feed": "frames"})[1].table("videos")
        return {name[:-4]: held for name, held in zip(table.names, table.held_out, strict=True)}

    return add


def test_trimmed_and_cropped_copies_share_a_split(sides):
    videos = {f"whole{i}": pan(i, 10) for i in range(6)}
    videos |= {f"trimmed{i}": pan(i, 10)[3:] for i in range(6)}
    videos |= {f"cropped{i}": [x[8:, 12:].copy() for x in pan(i, 10)] for i in range(6)}
    found = sides(**videos)
    assert all(found[f"whole{i}"] == found[f"trimmed{i}"] == found[f"cropped{i}"] for i in range(6))
    assert sum(found.values()) == 6


def test_a_later_copy_takes_its_split_and_one_of_both_splits_is_left_out(sides, caplog):
    before = sides(a=pan(0, 10), b=pan(1, 10))
    assert before["a"] != before["b"]
    after = sides(a2=pan(0, 8), b2=pan(1, 8))
    assert after == before | dict(a2=before["a"], b2=before["b"])
    assert sides(both=pan(0, 6) + pan(1, 6)) == after
    assert "Skipped both.mkv: shares footage with a training and a held-out" in caplog.text


def test_a_stored_split_stays_even_if_it_parts_copies(sides, tmp_path):
    sides(a=pan(0, 10), b=pan(0, 8))
    (path,) = tmp_path.rglob("sides.json")
    path.write_text(json.dumps(dict(zip(json.loads(path.read_text()), [True, False], strict=True))))
    found = sides(c=pan(1, 10))
    assert found["a"] != found["b"]
