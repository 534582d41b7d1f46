import collections
from collections import Counter
from types import SimpleNamespace

import pytest

from sdm_jax.errors import AbsentError
from sdm_jax.evaluation.probemotion import scoring
from sdm_jax.evaluation.probemotion.evaluate import with_stored_examples
from sdm_jax.evaluation.probemotion.tasks import classes
from tests.downloads import configured, note, resave, write, write_camerabench, write_ssv2

LABELS = {
    **{f"left{i}": ["pan-left", "regular-speed"] for i in range(14)},
    **{f"right{i}": ["pan-right", "fast-speed"] for i in range(13)},
    **{f"still{i}": ["static", "regular-speed"] for i in range(3)},
    "both": ["pan-left", "pan-right", "roll-CW", "pan-up"],
}


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    root = write_camerabench(tmp_path_factory.mktemp("bench"), LABELS, dict(right0=4, right3=5))
    (root / "videos/right1.mp4").unlink()
    write(root / "videos/right2.mp4", "<html>")
    return classes.camerabench_task(configured(camerabench=root))


def test_groups_are_balanced_over_usable_videos_and_then_split(task):
    def counts(split):
        return collections.Counter((x.video.rstrip("0123456789"), x.target) for x in split)

    speed, pan = task.problems
    assert counts(pan.train) == {("left", 0): 7, ("right", 1): 7}
    assert counts(pan.test) == {("left", 0): 3, ("right", 1): 3}
    assert counts(speed.test) == {("still", 0): 1, ("left", 1): 1, ("right", 2): 1}
    assert (speed.classes, pan.classes, task.batch_size) == (3, 2, 16)
    assert len({x.video for x in (*pan.train, *pan.test)}) == 20


def test_the_clips_of_one_film_share_a_split(tmp_path):
    labels = {f"-f{i // 4}.0.{i}": [("pan-left", "pan-right")[i % 2]] for i in range(40)}
    (pan,) = classes.camerabench_task(
        configured(camerabench=write_camerabench(tmp_path, labels))
    ).problems
    splits = [*scoring.split_validation(pan), pan.test]
    assert [len({x.video.split(".")[0] for x in split}) for split in splits] == [6, 1, 3]
    assert [len(split) for split in splits] == [24, 4, 12]


def test_the_source_lists_the_videos_in_use(task):
    ends = {x.video: x.last for problem in task.problems for x in (*problem.train, *problem.test)}
    assert {video.name for video in task.sources[0].videos()} == ends.keys()
    assert ends.pop("right3") == 4 and set(ends.values()) == {6}


def test_what_is_left_out_is_named(task):
    assert note(task.notes, "under 5 frames").endswith("(1): right0")
    assert note(task.notes, "download lacks").endswith("(1): right1")
    assert "right2.mp4" in note(task.notes, "unreadable (1)")
    assert note(task.notes, "two of its labels").endswith("(1): both (pan)")
    assert note(task.notes, "no group").endswith("(1): pan-up")
    assert "(6): dolly" in note(task.notes, "groups left out")


def test_real_gifs_are_read_and_a_real_bad_transcode_is_named(tmp_path, samples):
    labels = {name: ["zoom-in" if name in "ab" else "zoom-out"] for name in "abcde"}
    for path in write_camerabench(tmp_path, labels).glob("videos/*"):
        path.unlink()
    for name in "abcd":
        (tmp_path / f"{name}.gif").symlink_to(samples / "videos/movi_e_1.gif")
    (tmp_path / "e.mp4").symlink_to(samples / "videos/-2uIa-XMJC0.5.3.mp4")
    config = configured(camerabench=tmp_path)
    with pytest.raises(AbsentError, match=r"under 5 frames \(5\)"):
        classes.camerabench_task(config)
    config.features.fps = 4.0
    notes = classes.camerabench_task(config).notes
    assert "(4)" in note(notes, "GIF") and note(notes, "under 5 frames").endswith("(1): e")


def test_the_official_split_without_unknown_classes_and_missing_videos(tmp_path):
    write_ssv2(tmp_path, train=range(1, 21), validation=range(21, 24))
    (tmp_path / "20bn-something-something-v2/22.webm").unlink()
    resave(tmp_path / "labels/train.json", lambda text: text.replace("Closing", "Opening"))
    task = classes.ssv2_task(configured(ssv2=tmp_path))
    (problem,) = task.problems
    assert {x.video: x.target for x in problem.train} == {str(i): i % 3 for i in range(21) if i % 3}
    assert problem.test == [("ssv2", "21", 6, 0, ""), ("ssv2", "23", 6, 2, "")]
    assert problem.classes == 3
    assert note(task.notes, "download lacks").endswith("(1): 22")
    unknown = note(task.notes, "class is unknown")
    assert "(6): 12 (opening something)" in unknown and unknown.endswith("...")


def test_classes_are_balanced_after_short_videos_are_dropped(tmp_path):
    write_ssv2(tmp_path, train=range(1, 21), validation=range(21, 28))
    short = {"3", "6", "9", "22"}
    names = [str(i) for i in range(1, 28)]
    table = SimpleNamespace(
        source="ssv2", names=names, frames=[6 if x in short else 7 for x in names]
    )
    task = classes.ssv2_task(configured(ssv2=tmp_path))
    task = with_stored_examples(task, SimpleNamespace(table=lambda name: table))
    (problem,) = task.problems
    assert Counter(x.target for x in problem.train) == {0: 3, 1: 3, 2: 3}
    assert Counter(x.target for x in problem.test) == {0: 1, 1: 1, 2: 1}
    assert not short & {x.video for x in (*problem.train, *problem.test)}
    assert task.notes[-1] == "Balancing by class kept 9 and 3 of 17 training and 6 test clips."
