import shutil

import pytest
from PIL import Image

from sdm_jax.data.sources import dl3dv
from sdm_jax.data.sources.download import in_test
from sdm_jax.errors import AbsentError, UserError
from tests.downloads import configured, note, resave, scene_name, write, write_dl3dv, write_scene

TABLE = ".cache/DL3DV-valid.csv"


def read(root, **data):
    return dl3dv.from_config(configured(dl3dv=root, **data))


def shown(video):
    return [frame[-1, -1, 0] for frame in video.frames(2.0, 8)]


@pytest.mark.parametrize("inner", ["", scene_name(0), "nerfstudio"])
@pytest.mark.parametrize("images", ["images_8", "images_4"])
def test_the_duration_gives_the_rate(tmp_path, inner, images):
    write_scene(tmp_path / "DL3DV-ALL/1K" / scene_name(0) / inner, 9, images)
    write(tmp_path / "DL3DV-valid.csv", f"hash,duration\n{scene_name(0)},2.25")
    (video,) = read(tmp_path).videos()
    assert (video.name, shown(video)) == (scene_name(0), [1, 3, 5, 7, 9])


def test_a_scene_whose_frames_would_repeat_is_left_out_of_new_runs(tmp_path, caplog):
    for i in range(2):
        write_scene(tmp_path / "1K" / scene_name(i), 4)
    write(tmp_path / "DL3DV-valid.csv", f"hash,duration\n{scene_name(0)},2\n{scene_name(1)},4")
    assert list(map(shown, read(tmp_path).videos())) == [[1, 2, 3, 4]]
    assert note(caplog.messages, "would repeat").endswith(f"(1): {scene_name(1)}")
    released = read(tmp_path, skip_repeats=False)
    assert len(released.videos()) == 2 and released.stamp != read(tmp_path).stamp


def test_missing_images_shift_no_other_and_change_the_stamp(tmp_path):
    stamp, (before,) = read(write_dl3dv(tmp_path, 1)).stamp, read(tmp_path).videos()
    for n in (2, 4, 16, 17, 18, 19, 20):
        (tmp_path / f"1K/{scene_name(0)}/images_8/frame_{n:05d}.png").unlink()
    (video,) = read(tmp_path).videos()
    assert shown(video) == [1, 3, 5, 7, 9, 11, 13, 15]
    assert read(tmp_path).stamp != stamp and video.fingerprint != before.fingerprint


def test_an_image_that_is_overwritten_changes_the_stamp(tmp_path):
    before = read(write_dl3dv(tmp_path, 1)).stamp
    Image.new("L", (8, 8)).save(tmp_path / f"1K/{scene_name(0)}/images_8/frame_00003.png")
    assert read(tmp_path).stamp != before


def test_no_scene_changes_sides_when_others_go(tmp_path):
    before = {video.name: video.held_out for video in read(write_dl3dv(tmp_path)).videos()}
    shutil.rmtree(tmp_path / "1K")
    after = {video.name: video.held_out for video in read(tmp_path).videos()}
    assert after.items() < before.items() and set(after.values()) == {True, False}
    assert sum(in_test(str(i)) for i in range(7000)) == pytest.approx(2100, abs=100)


def test_scenes_that_are_left_out_are_named(tmp_path, caplog):
    write_dl3dv(tmp_path, 4)
    (tmp_path / f"1K/{scene_name(0)}/transforms.json").unlink()
    shutil.rmtree(tmp_path / f"2K/{scene_name(1)}")
    write(tmp_path / f"1K/{scene_name(2)}/transforms.json", "{}")
    write(tmp_path / f"1K/{scene_name(4)}.zip", "")
    write_scene(tmp_path / "8K" / scene_name(5), 2)
    write_scene(tmp_path / "1K" / scene_name(6), 2)
    videos = {video.name: video for video in read(tmp_path).videos()}
    assert videos.keys() == {scene_name(2), scene_name(3)}
    causes = {0: "transforms.json", 1: "download lacks", 4: "zipped", 5: "7K", 6: "is unknown"}
    for i, cause in causes.items():
        assert note(caplog.messages, cause).endswith(f"(1): {scene_name(i)}")
    with pytest.raises(UserError, match='transforms.json: lacks "frames"'):
        shown(videos[scene_name(2)])


def test_zips_alone_are_refused_with_the_cure(tmp_path):
    write(tmp_path / f"1K/{scene_name(0)}.zip", "")
    with pytest.raises(UserError, match="only zipped scenes.*Unzip"):
        read(tmp_path)


def test_a_rate_stands_in_for_unknown_durations(tmp_path):
    write_scene(tmp_path / scene_name(0), 7)
    with pytest.raises(AbsentError, match="duration is unknown.*config.data.dl3dv_fps"):
        read(tmp_path)
    source = read(tmp_path, dl3dv_fps=6)
    assert shown(source.videos()[0]) == [1, 4, 7]
    assert scene_name(0) in note(source.notes, "taken to have 6 fps")
    assert source.stamp != read(tmp_path, dl3dv_fps=5).stamp


def test_durations_saved_again_read_the_same(tmp_path):
    before = read(write_dl3dv(tmp_path, 2))
    resave(tmp_path / TABLE, lambda text: text.upper().replace(",", ", ") + "\n,,,")
    assert read(tmp_path) == before


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("duration", "length", "has no line that names the columns"),
        ("5.0", "5 s", "line 2: '5 s' is not a number"),
        ("5.0", "5,0", "line 2: has more cells"),
        ("5.0", "0", "line 2 has duration '0'"),
    ],
)
def test_unclear_durations_are_refused(tmp_path, old, new, said):
    resave(write_dl3dv(tmp_path, 1) / TABLE, lambda text: text.replace(old, new))
    with pytest.raises(UserError, match=f"DL3DV-valid.csv: {said}"):
        read(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", ";").replace("5.0", "5,0"),
        lambda text: text.replace("5.0", '"5,0"'),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace("5.0", "5.000e+00"),
        lambda text: text.rstrip() + "\nTotal,,,10.0",
        lambda text: "Scenes\n\n" + text.rstrip() + '\n,"2 scenes"',
    ],
)
def test_a_spreadsheets_table_gives_the_same_scenes_and_notes(tmp_path, change):
    resave(write_dl3dv(tmp_path, 2) / TABLE, change)
    source = read(tmp_path)
    assert ([scene.seconds for scene in source.scenes], source.notes) == ([5, 5], [])


def test_a_comma_that_may_part_thousands_is_refused(tmp_path):
    table = write_dl3dv(tmp_path, 1) / TABLE
    resave(table, lambda text: text.replace(",", ";").replace("5.0", "1,234"))
    with pytest.raises(UserError, match="line 2: '1,234' may be 1234 or 1.234"):
        read(tmp_path)


def test_scenes_without_a_duration_are_counted_against_all(tmp_path):
    resave(write_dl3dv(tmp_path, 3) / TABLE, lambda text: text.replace("5.0", "", 2))
    assert "of 3 scenes, those left out" in (line := note(read(tmp_path).notes, "is unknown"))
    assert "unknown; set config.data.dl3dv_fps to use them (2)" in line


def test_the_real_table_of_durations(tmp_path, samples):
    (tmp_path / "cache").symlink_to(samples / "annotations/dl3dv")
    rows = (tmp_path / "cache/DL3DV-valid.csv").read_text().splitlines()
    timed, untimed = rows[1][:64], rows[-1][:64]
    for name in (timed, untimed):
        write_scene(tmp_path / name, 2)
    source = read(tmp_path)
    assert [(scene.name, scene.seconds) for scene in source.scenes] == [(timed, 63.83)]
    assert untimed in note(source.notes, "duration is unknown")
    assert "(31)" in note(source.notes, "download lacks")
