from collections import Counter
from types import SimpleNamespace

from sdm_jax.evaluation.probemotion.evaluate import with_stored_examples
from sdm_jax.evaluation.probemotion.tasks import classes
from tests.downloads import configured, note, resave, write_ssv2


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
