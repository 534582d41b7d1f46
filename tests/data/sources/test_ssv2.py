import json
import shutil

import pytest

from sdm_jax.data.sources import ssv2
from sdm_jax.errors import AbsentError, UserError
from tests.downloads import configured, resave, write, write_ssv2
from tests.helpers import write_video

VIDEOS = "20bn-something-something-v2"


@pytest.mark.parametrize("prefix", ["labels/", "something-something-v2-"])
def test_validation_is_held_out(tmp_path, prefix):
    write_ssv2(tmp_path / "download/nested", prefix=prefix)
    write(tmp_path / "__MACOSX/train.json", "")
    videos = ssv2.from_config(configured(ssv2=tmp_path)).videos()
    assert {v.name: v.held_out for v in videos} == {str(i): i > 6 for i in range(1, 10)}
    assert len(list(videos[0].frames(2.0, 8))) == 7


def test_a_missing_video_changes_the_stamp_and_is_named(tmp_path):
    before = ssv2.read(write_ssv2(tmp_path)).stamp
    (tmp_path / VIDEOS / "1.webm").unlink()
    source = ssv2.read(tmp_path)
    assert source.stamp != before
    with pytest.raises(UserError, match="1.webm: is in the labels, but not under"):
        source.videos()[0].frames(2.0, 8)


def test_a_video_that_is_replaced_changes_the_stamp(tmp_path):
    before = ssv2.read(write_ssv2(tmp_path)).stamp
    write_video(tmp_path / VIDEOS / "1.webm", 7, seed=99)
    assert ssv2.read(tmp_path).stamp != before


def test_absent_data_names_the_key_the_download_and_the_layout(tmp_path):
    shutil.rmtree(write_ssv2(tmp_path / "labels_only") / VIDEOS)
    (tmp_path / "empty").mkdir()
    for setting in ("", *(tmp_path / x for x in ("nowhere", "empty", "labels_only"))):
        with pytest.raises(AbsentError, match=f"config.data.ssv2: .*Download .*{VIDEOS}/ID.webm"):
            ssv2.from_config(configured(ssv2=setting))


def test_labels_saved_again_read_the_same(tmp_path):
    before = ssv2.read(write_ssv2(tmp_path))
    resave(tmp_path / "labels/labels.json", str.upper)
    resave(tmp_path / "labels/train.json", lambda text: text.replace('"1"', "1"))
    assert ssv2.read(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("labels/train.json", "[{", "train.json: is not JSON"),
        ("labels/train.json", [dict(id="1")], 'train.json: .* "id" and "template"'),
        ("labels/train.json", [dict(id="7", template="a")], "shares 1 ids .* such as 7"),
        ("labels/train.json", [dict(id="1", template=x) for x in "ab"], "id 1 two classes"),
        ("labels/labels.json", dict(a="1"), "labels.json: skips or repeats a class"),
        ("labels/labels.json", ["a"], "labels.json: is not the table of classes"),
        ("old/train.json", [], "train.json could be .* or "),
    ],
)
def test_bad_labels_are_refused(tmp_path, name, content, said):
    write(write_ssv2(tmp_path, [1], [7]) / name, content)
    with pytest.raises(UserError, match=said):
        ssv2.read(tmp_path)


def test_utf16_is_refused(tmp_path):
    (write_ssv2(tmp_path, [1], [7]) / "labels/train.json").write_text("[]", encoding="utf-16")
    with pytest.raises(UserError, match="train.json: is not UTF-8"):
        ssv2.read(tmp_path)


def test_real_labels_and_a_real_video(tmp_path, samples):
    (tmp_path / "labels").symlink_to(samples / "annotations/ssv2")
    write(tmp_path / "train.json", [])
    (tmp_path / "74225.webm").symlink_to(samples / "videos/ssv2_closing_b.webm")
    source = ssv2.read(tmp_path)
    assert {source.classes[name] for name in source.validation.values()} == set(range(174))
    official = json.loads((tmp_path / "labels/labels.json").read_bytes())
    expected = official["Spinning something that quickly stops spinning"]
    assert source.classes[source.validation["74225"]] == int(expected)
    assert len(list(source.videos()[0].frames(2.0, 8))) == 9
