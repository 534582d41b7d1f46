from sdm_jax.evaluation.probemotion.tasks import ssv2
from tests.downloads import configured, note, resave, write_ssv2


def test_the_official_split_without_unknown_classes_and_missing_videos(tmp_path):
    write_ssv2(tmp_path, train=range(1, 21), validation=range(21, 24))
    (tmp_path / "20bn-something-something-v2/22.webm").unlink()
    resave(tmp_path / "labels/train.json", lambda text: text.replace("Closing", "Opening"))
    task = ssv2.task(configured(ssv2=tmp_path))
    (problem,) = task.problems
    assert {x.video: x.target for x in problem.train} == {str(i): i % 3 for i in range(21) if i % 3}
    assert problem.test == [("ssv2", "21", 6, 0), ("ssv2", "23", 6, 2)] and problem.classes == 3
    assert note(task.notes, "download lacks").endswith("(1): 22")
    unknown = note(task.notes, "class is unknown")
    assert "(6): 12 (opening something)" in unknown and unknown.endswith("...")
