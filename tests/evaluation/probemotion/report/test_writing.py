"""The page says what the results say, whatever is absent and whatever things are called."""

import base64
import dataclasses
import html
import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

from sdm_jax.config import load_config
from sdm_jax.evaluation.probemotion.report import write_report
from sdm_jax.sdm.probe_results import Results, summarise
from tests.evaluation.probemotion.report import invented

CAMERA = ("vx", "vy", "vz", "yaw", "pitch", "roll")
HOSTILE = '<script>"$\\oops{$ & </pre>'
DASH = "\N{EN DASH}"
CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
)

# Lays the report out at a phone's width, which a headless window cannot be given.
PHONE = """<iframe src="report.html" style="width:360px;height:640px" onload="
  const page = this.contentDocument, root = page.documentElement;
  const tables = [...page.querySelectorAll('section:not(#published) > .scroll')];
  page.querySelectorAll('details').forEach(x => x.open = true);
  document.body.textContent = JSON.stringify({
    drawn: [...page.images].filter(x => x.naturalWidth).length,
    overflow: root.scrollWidth - root.clientWidth,
    tables: tables.length,
    clipped: tables.filter(x => x.scrollWidth > x.clientWidth).length,
  })"></iframe>"""


def write(folder, results, metrics=(), summary=(), name="quick"):
    path = folder / "report.html"
    write_report(path, name, load_config("quick"), 4000, list(metrics), results, summary)
    return path.read_text("utf-8")


def sections(page):
    found = re.findall("<section .*?</section>", page, re.DOTALL)
    trees = (ElementTree.fromstring(re.sub("(<img [^>]*)>", r"\1/>", x)) for x in found)
    return {tree.get("id"): tree for tree in trees}


def rows(element):
    """The cells of the first table, by the first of each row."""
    cells = [[" ".join(x.itertext()) for x in row] for row in element.find(".//tbody")]
    return {row[0]: row[1:] for row in cells}


def captions(element):
    return [x.text for x in element.iter("figcaption")]


def run(seed):
    tasks = [
        invented.task("synthetic_camera", CAMERA, seed=seed),
        invented.task("synthetic_object", "xyz", seed=seed + 10),
        invented.task("camerabench", seed=seed),
    ]
    return Results(tasks, {"ssv2": "Expected:\n  ROOT/labels/train.json"})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("report")


@pytest.fixture(scope="module")
def page(folder):
    metrics = invented.metrics(200_000, ["kubric", "ssv2"])
    return write(folder, run(0), metrics, summarise([run(0), run(1)]))


def test_every_part_is_there(page):
    found = sections(page)
    tasks = ["synthetic_camera", "synthetic_object", "camerabench"]
    assert list(found) == ["probes", "tokens", "training", "runs", *tasks, "skipped", "published"]
    assert captions(found["training"])[1:] == ["Loss on kubric", "Loss on ssv2"]
    assert captions(found["tokens"]) == ["p against r on synthetic scenes"]
    assert captions(found["synthetic_camera"])[1:] == [*CAMERA, "clip 0", "clip 1"]
    assert found["synthetic_camera"].find("ul/li").text == "A note."
    assert found["skipped"].find("pre").text == run(0).skipped["ssv2"]


def test_the_file_is_small_and_needs_nothing_else(page):
    links = re.findall('(?:src|href)="([^"]*)"', page)
    assert {re.match("data:|#|", x)[0] for x in links} == {"data:", "#"}
    assert not re.search(r"<script|url\(|@import", page)
    assert len(page) < 1_000_000


def test_tables_hold_the_scores(page):
    task, found = run(0).tasks[1], sections(page)
    x = next(x for x in task.scores if x.descriptor == "residual" and x.headline)
    value, interval = f"{x.validated:.3f}", f"{x.low:.3f}{DASH}{x.high:.3f}"
    assert rows(found[task.name])["SDM, r"] == [value, interval, f"{x.best:.3f}"]
    assert len(found[task.name].findall("details//tbody/tr")) == len(task.scores)

    overview = list(rows(found["probes"]).values())[1]
    assert overview[0] == f"{value} {interval}"
    for cell, prefixes in zip(overview[1:], ["untrained", ("cls", "mean")], strict=True):
        best = min(x.validated for x in task.scores if x.descriptor.startswith(prefixes))
        assert cell.startswith(f"{best:.3f} ")


def test_a_sample_shows_its_frames_and_motion(page):
    sample = run(0).tasks[1].samples[0]
    clip = sections(page)["synthetic_object"].find("figure")
    assert len(clip.findall(".//img")) == len(sample.frames)
    assert rows(clip) == {
        "true": [f"{x:.3f}" for x in sample.truth],
        "predicted": [f"{x:.3f}" for x in sample.predicted],
    }


def test_several_runs_give_mean_and_deviation(page):
    a, b = (run(seed).tasks[0].scores[1].validated for seed in (0, 1))
    expected = f"{(a + b) / 2:.3f} ± {abs(a - b) / 2**0.5:.3f}"
    assert rows(sections(page)["runs"])["SDM, p"][0] == expected


def test_published_figures_stand_apart(page):
    found = sections(page)
    assert [name for name, x in found.items() if "DeltaTok" in "".join(x.itertext())] == [
        "published"
    ]
    assert "not measured here" in found["published"].find("p").text


@pytest.mark.parametrize(
    ("metrics", "legend"),
    [
        ([], None),
        ([dict(step=1, loss=1.0)], {"training"}),
        (invented.metrics(0), {"training", "held out"}),
    ],
)
def test_no_tasks_and_few_rows(tmp_path, metrics, legend):
    found = sections(write(tmp_path, Results([], {}), metrics))
    assert list(found) == ["probes", "training", "published"]
    assert "No task was probed" in found["probes"].find("p").text
    picture = found["training"].find(".//img")
    if legend is None:
        assert picture is None
    else:
        svg = base64.b64decode(picture.get("src").partition(",")[2]).decode()
        assert set(re.findall(">(training|held out)<", svg)) == legend


def test_a_classification_at_one_length_has_only_tables_and_clips(tmp_path):
    found = sections(write(tmp_path, Results([invented.task("ssv2", lengths=[3])], {})))
    assert "tokens" not in found
    assert captions(found["ssv2"]) == ["clip 0", "clip 1"]
    assert re.fullmatch(r"\d+\.\d", rows(found["ssv2"])["SDM, p"][0])


def test_names_and_notes_stay_text(tmp_path):
    task = invented.task("dl3dv", [HOSTILE])
    task = dataclasses.replace(
        task,
        notes=[HOSTILE],
        scores=[*task.scores, invented.score("dl3dv", f"external_{HOSTILE}", 0.5)],
        samples=[task.samples[0]._replace(name=HOSTILE), task.samples[1]._replace(name="\udce9")],
    )
    results = Results([task], {"davis": HOSTILE})
    page = write(tmp_path, results, invented.metrics(100, [HOSTILE]), name=HOSTILE)
    found = sections(page)
    assert "<script" not in page
    assert html.unescape(re.search("<h1>(.*?)</h1>", page)[1]) == HOSTILE
    assert captions(found["dl3dv"])[1:] == [HOSTILE, HOSTILE, r"\udce9"]
    assert captions(found["training"])[1] == f"Loss on {HOSTILE}"
    assert f"External, {HOSTILE}" in rows(found["dl3dv"])
    assert found["dl3dv"].find("ul/li").text == found["skipped"].find("pre").text == HOSTILE


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_a_browser_draws_every_picture_and_fits_a_phone(folder, page):
    (folder / "phone.html").write_text(PHONE)
    flags = CHROMIUM_FLAGS.split()
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")  # Chromium does not start as root otherwise.
    command = ["chromium", *flags, f"--user-data-dir={folder / 'profile'}", folder / "phone.html"]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(re.search("<body>(.*)</body>", output, re.DOTALL)[1])
    assert seen == dict(drawn=page.count("<img "), overflow=0, tables=7, clipped=0)
