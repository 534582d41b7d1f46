import csv
import dataclasses
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import unquote

import pytest

from sdm_jax.commands import videos as videos_module
from sdm_jax.embedding import gallery
from sdm_jax.main import main
from sdm_jax.sdm import loading
from sdm_jax.tagging import shots
from sdm_jax.tagging.tags import Tags
from tests.evaluation.probemotion.report.test_writing import CHROMIUM_FLAGS
from tests.helpers import write_frames, write_video
from tests.models import random_model, small_model
from tests.video.test_cuts import two_shots

NAMES = ["=1+1.mkv", "café 東京 #1?%.mkv", '<img src=x onerror="a()"><!--<script>.mkv']


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Tags into ./out with a small model, and returns the exit status and the videos it opened."""
    monkeypatch.chdir(tmp_path)
    marked = shots.MarkedVideo

    def start(*arguments, model=None):
        opened = []
        for module in (videos_module, loading):
            monkeypatch.setattr(module, "load", lambda _: model or small_model())
        monkeypatch.setattr(shots, "MarkedVideo", lambda x, *a: opened.append(x) or marked(x, *a))
        return main(["tag", "--out=out", *map(str, arguments)]), sorted(x.name for x in opened)

    return start


def rows(folder="out"):
    return [json.loads(line) for line in Path(folder, "shots.jsonl").read_text().splitlines()]


def nearest(capsys, *arguments):
    capsys.readouterr()
    assert main(["similar", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)["nearest"]


def test_a_joined_video_has_the_rows_of_its_parts_everywhere(run, capsys):
    frames = two_shots(6, 8)
    parts = [
        write_frames(Path(f"in/{i}.mkv"), x, 2) for i, x in enumerate([frames[:6], frames[6:]])
    ]
    joined = write_frames(Path("in/joined.mkv"), frames, 2)
    assert run("in")[0] == 0 and "3/3" in capsys.readouterr().err
    first, second, *both = rows()
    assert [(x["shot"], x["start_s"], x["end_s"]) for x in both] == [(0, 0, 3), (1, 3, 7)]
    for part, shot in zip((first, second), both, strict=True):
        assert [shot[x] for x in Tags._fields] == pytest.approx(
            [part[x] for x in Tags._fields], abs=2e-4
        )
    assert small_model().tag(joined) == [pytest.approx(x, abs=2e-4) for x in both]
    with Path("out/shots.csv").open(encoding="utf-8", newline="") as file:
        assert list(csv.DictReader(file)) == [{k: str(x) for k, x in r.items()} for r in rows()]

    for shot, part in enumerate(parts):
        best = nearest(capsys, part, "--among=out")[0]
        assert (Path(best["video"]).name, best["shot"]) == ("joined.mkv", shot)
        assert best["distance"] < 1e-3
    assert nearest(capsys, joined, "--among=out")[0]["video"].endswith("1.mkv")
    unseen = write_frames(Path("unseen.mkv"), frames[:12], 2)
    best = nearest(capsys, unseen, "--among=out", "--shot=0", "--by=object")[0]
    assert (best["shot"], best["end_s"]) == (0, 3) and best["distance"] < 1e-3

    assert main(["embed", "in", "--out=tokens", "--no-plots"]) == 0
    with Path("tokens/joined.motion.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [x["end_s"] for x in csv.DictReader(file) if x["cut"] == "1"] == ["3.000"]
    assert not list(Path("tokens").glob("*.png"))
    for path in Path("tokens").glob("*.npz"):  # The index alone answers.
        path.write_bytes(b"")
    best = nearest(capsys, parts[0], "--among=tokens")[0]
    assert (Path(best["video"]).name, best["shot"], best["end_s"]) == ("joined.mkv", 0, 3)


def test_workers_and_reruns_give_the_table_of_one_unbroken_run(run):
    videos = [write_video(Path(f"in/{i}.mkv"), 3 + i, seed=i) for i in range(5)]
    first = run(*videos[1:], "--workers=2", "--worker=1")[1]  # before the first video has arrived
    second = run("in", "--workers=2", "--worker=0")[1]
    assert sorted({*first, *second} - {"0.mkv"}) == [x.name for x in videos[1:]]
    assert not set(first) & set(second) and set(run("in")[1]) <= {"0.mkv"}
    journal = min(Path("out/journals").glob("*.jsonl"))
    journal.write_bytes(journal.read_bytes()[:-9])  # as a kill would leave it
    assert len(run("in")[1]) == 1 and run("in") == (0, [])
    min(Path("out/pictures").rglob("*.jpg")).unlink()
    assert len(run("in")[1]) == 1 and len(list(Path("out/pictures").rglob("*.jpg"))) == 5

    videos[0].rename("in/renamed.mkv")
    videos[1].unlink()
    write_video(videos[2], 4, seed=9)
    videos[3].write_text("no longer a video")
    write_video(Path("in/short.mkv"), 1, seed=0)
    assert run("in") == (2, ["2.mkv", "3.mkv", "short.mkv"])
    assert run("in", "--out=fresh", "--no-pictures")[0] == 2 and not Path("fresh/pictures").exists()
    assert [x["video"] for x in rows()] == ["./in/2.mkv", "./in/4.mkv", "./in/renamed.mkv"]
    assert rows() == [pytest.approx(x, abs=2e-4) for x in rows("fresh")]


def test_a_folder_or_a_model_that_does_not_fit_is_refused(run, capsys):
    video = write_video(Path("a.mkv"), 3, seed=0)
    Path("mine").mkdir()
    Path("mine/index.html").write_text("my page")
    assert run(video)[0] == 0 and run(".") == (0, [])  # Its own pictures are no videos.
    for arguments, model, said in [
        (["--out=mine"], None, "has a index.html that is not ours"),
        ([], random_model(seed=1), "from another model"),
        ([], dataclasses.replace(small_model(), probes={}), "Tags need a model with"),
    ]:
        assert run(video, *arguments, model=model) == (2, []) and said in capsys.readouterr().err
    assert Path("mine/index.html").read_text() == "my page"
    assert main(["embed", "a.mkv", "--out=out"]) == 2
    Path("out/tagging.json").unlink()  # The journals then hold another model's tags.
    assert run(video, model=random_model(seed=1)) == (0, ["a.mkv"])


def test_a_folder_keeps_the_dtype_that_it_was_made_with(run, capsys):
    run("absent.mkv")
    for command in ("tag", "embed"):
        arguments = [command, "absent.mkv", f"--out={command}"]
        main([*arguments, "--dtype=bfloat16"])
        main([*arguments, "--dtype=bfloat16"])
        assert "--dtype" not in capsys.readouterr().err
        assert main(arguments) == 2 and "made with --dtype bfloat16" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["shots.csv", "shots.jsonl", "shots.index", "index.html"])
def test_a_file_that_the_user_made_or_edited_is_kept(run, capsys, name):
    video, path = write_video(Path("a.mkv"), 3, seed=0), Path("out", name)
    path.parent.mkdir()
    path.write_text("mine")
    assert run(video) == (2, []) and path.read_text() == "mine"
    path.unlink()
    assert run(video)[0] == 0
    path.write_bytes(edited := path.read_bytes().replace(b"\n", b",good\n") + b" ")
    assert run(video)[0] == 2 and path.read_bytes() == edited
    assert f"{name}: was edited" in capsys.readouterr().err
    path.unlink()
    assert run(video) == (0, []) and len(rows()) == 1


def test_embedding_keeps_a_users_index_and_an_edited_table(run):
    video = write_video(Path("a.mkv"), 3, seed=0)
    run(video)
    command, table = ["embed", "a.mkv", "--out=.", "--no-plots"], Path("a.motion.csv")
    Path("shots.index").write_text("mine")
    assert main(command) == 2 and Path("shots.index").read_text() == "mine"
    Path("shots.index").unlink()
    assert main(command) == 0
    table.write_text("mine")
    os.utime(table, (later := Path("a.npz").stat().st_mtime + 5, later))
    write_video(video, 4, seed=1)
    assert main(command) == 0 and len(table.read_text().splitlines()) == 4
    assert [x.read_text() for x in Path().glob("a.motion.edited-*.csv")] == ["mine"]


def test_the_previews_of_deleted_and_changed_videos_go(run):
    videos = [write_video(Path(f"in/{i}.mkv"), 3, seed=i) for i in range(3)]
    shutil.copy(videos[0], "in/copy.mkv")
    run("in")
    before = set(Path("out").rglob("*.jpg"))
    videos[0].unlink()
    videos[1].unlink()
    write_video(videos[2], 3, seed=9)
    assert run("in") == (0, ["2.mkv"])
    after = set(Path("out").rglob("*.jpg"))
    assert (len(before), len(after), len(before & after)) == (3, 2, 1)


def test_a_list_names_the_videos_and_a_table_replaces_their_cuts(run, capsys):
    names = ["café, 1.mkv", "b.mkv"]
    for name in names:
        write_frames(Path(name), two_shots(4, 4), 2)
    Path("list.txt").write_text("\r\n".join([*names, ""]), "utf-8-sig")
    assert run("--list=list.txt") == (0, sorted(names))
    assert [x["start_s"] for x in rows()] == [0, 2, 0, 2]
    Path("cuts.csv").write_text(f"Video;start_s\n{names[0]};3\n{names[0]};1,5\n", "cp1252")
    assert run(*names, "--cuts=cuts.csv") == (0, names[:1])
    assert [x["start_s"] for x in rows()] == [0, 2, 0, 1.5, 3]
    assert run(*names, "--cuts=cuts.csv") == (0, [])
    for options, cut in [([], ["2.000"]), (["--cuts=cuts.csv"], ["1.500", "3.000"])]:
        assert main(["embed", names[0], "--out=tokens", "--no-plots", *options]) == 0
        with Path("tokens/café, 1.motion.csv").open(encoding="utf-8-sig", newline="") as file:
            blank = [x for x in csv.DictReader(file) if not x["camera_right"]]
        assert [(x["end_s"], x["cut"], x["readable"]) for x in blank] == [
            (x, "1", "0") for x in cut
        ]
    Path("cuts.csv").write_text("video,start_s\ntypo.mkv,1\n")
    assert run(*names, "--cuts=cuts.csv") == run() == (2, [])
    assert "cuts.csv: line 2: there is no 'typo.mkv'" in capsys.readouterr().err


def test_each_row_names_its_own_file(run, monkeypatch, tmp_path):
    name = "Recording at 9.41\u202fAM.mkv"
    for folder in ("pictures", "other"):
        write_video(tmp_path / folder / name, 3, seed=0)
        monkeypatch.chdir(tmp_path / folder)
        assert run(".", f"--out={tmp_path}")[0] == 0
    with (tmp_path / "shots.csv").open(encoding="utf-8", newline="") as file:
        found = [x["video"] for x in csv.DictReader(file)]
    assert found == [str(tmp_path / folder / name) for folder in ("other", "pictures")]


def test_a_shot_between_two_of_the_models_frames_has_a_row_of_its_own(tmp_path):
    frames = two_shots(32, 6, step=0.01)
    video = write_frames(tmp_path / "a.mkv", [*frames, *frames[:25], *frames[-5:]], 20)
    found = [(x["start_s"], x["camera"] == "unknown") for x in small_model().tag(video)]
    assert found == [(0, False), (1.6, True), (1.9, False), (3.15, True)]


DRIVER = """<iframe src="out/index.html" style="width:1200px;height:800px" onload="
  const page = this.contentDocument, view = this.contentWindow, form = page.forms[0];
  const count = () => page.getElementById('count').textContent;
  const cards = () => page.querySelectorAll('figure').length;
  const seen = {all: count(), drawn: cards(), broken: page.querySelectorAll('img[src=x]').length};
  seen.names = [...page.querySelectorAll('.name')].slice(0, 3).map(x => x.textContent);
  seen.links = [...page.querySelectorAll('figure a')].slice(0, 3).map(x => x.pathname);
  view.scrollTo(0, 1e6); view.dispatchEvent(new Event('scroll')); seen.scrolled = cards();
  form.querySelector('[value=roll_left]').click(); seen.rolling = count();
  form.text.value = '7.MP4'; form.dispatchEvent(new Event('input')); seen.named = count();
  form.shortest.value = 2; form.dispatchEvent(new Event('input')); seen.long = count();
  page.querySelector('button[value=reject]').click(); page.getElementById('all').click();
  form.reset(); form.dispatchEvent(new Event('input'));
  page.querySelectorAll('button[value=keep]')[2].click();
  view.URL.createObjectURL = file => void file.text().then(text => {
    document.body.textContent = encodeURIComponent(JSON.stringify({...seen, saved: text})) });
  page.getElementById('save').click()"></iframe>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_a_browser_filters_5000_shots_and_keeps_names_as_text(tmp_path):
    names = [*NAMES, *(f"{i}.mp4" for i in range(3, 5000))]
    tagged = []
    for i, name in enumerate(names):
        tags = Tags(moves="pan_left+roll_left" if i % 5 == 2 else "static")
        row = dict(video=name, shot=0, start_s=0, end_s=1 + (i < 30), **tags._asdict())
        tagged.append(dict(content=[str(tmp_path / name)], rows=[row], pictures=[]))
    gallery.write_page(tmp_path / "out", tagged)
    (tmp_path / "driver.html").write_text(DRIVER)
    flags = [
        *CHROMIUM_FLAGS.split(),
        "--virtual-time-budget=5000",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    command = ["chromium", *flags, f"--user-data-dir={tmp_path / 'p'}", tmp_path / "driver.html"]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(unquote(re.search("<body>(.*)</body>", output, re.DOTALL)[1]))
    assert (seen["all"], seen["broken"], seen["names"]) == ("5000 of 5000 shots", 0, NAMES)
    assert [unquote(x) for x in seen["links"]] == [str(tmp_path / name) for name in NAMES]
    assert 0 < seen["drawn"] < seen["scrolled"] < 500
    assert (seen["rolling"], seen["named"]) == ("1000 of 5000 shots", "500 of 5000 shots")
    saved = [(x["video"], x["end_s"]) for x in csv.DictReader(seen["saved"].splitlines())]
    assert seen["long"] == "3 of 5000 shots"
    assert saved == [(NAMES[2], "2"), ("17.mp4", "2"), ("27.mp4", "2")]
