import csv
import dataclasses
import functools
import json
import os
import wave
from pathlib import Path

import av
import jax
import numpy as np
import pytest
from PIL import Image

import sdm_jax
from sdm_jax.commands import videos as videos_module
from sdm_jax.embedding import motion
from sdm_jax.embedding.motion import plot
from sdm_jax.main import main
from sdm_jax.sdm import loading
from sdm_jax.tagging import shots
from tests.helpers import snapshot, write_video
from tests.models import exported, random_model, small_model

NAMES = ["a b.mkv", "café 東京.mkv", 'it\'s "so", $x$.mkv', "-2.MKV", "=1+1.mkv", "v1.2.mkv"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Embeds into ./out with a model that is compiled only once, and with blank plots."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(motion, "plot", lambda *_: b"")

    def start(*arguments, model=None):
        for module in (videos_module, loading):
            monkeypatch.setattr(module, "load", lambda _: model or small_model())
        return main(["embed", "--model=m", "--out=out", *map(str, arguments)])

    return start


@functools.cache
def without_probes():
    return dataclasses.replace(small_model(), probes={})


def outputs(suffix=".npz"):
    return sorted(str(path.relative_to("out")) for path in Path("out").rglob(f"*{suffix}"))


def assert_holds(name, video, window=0):
    frames, times = sdm_jax.read_video(video, size=32, source_fps=2)
    with np.load(Path("out", name)) as file:
        tokens = [file["primary"], file["residual"]]
        np.testing.assert_allclose(tokens, small_model().encode(frames, window), atol=1e-5)
        np.testing.assert_array_equal(file["times"], times)


def write_mp4(path):
    """With its index first, so that a cut copy still opens."""
    with av.open(str(path), "w", options=dict(movflags="faststart")) as container:
        stream = container.add_stream("mpeg4", 2, width=64, height=64)
        for pixels in np.random.default_rng(0).integers(0, 256, (60, 64, 64, 3), np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())


def test_good_videos_are_done_and_each_bad_one_gets_one_line(run, capsys):
    for i, name in enumerate(NAMES):
        write_video(Path("in", name), 2 + 3 * i, seed=i)
    write_mp4(whole := Path("whole.mp4"))
    Path("in/cut.mp4").write_bytes(whole.read_bytes()[: whole.read_bytes().index(b"mdat") + 4])
    Path("in/empty.mp4").touch()
    Path("in/page.mp4").write_text("<!doctype html><title>404</title>")
    write_video(Path("in/one.mkv"), 1, seed=0)
    with wave.open("in/sound.wav", "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(16000))
    Path("nothing").mkdir()

    assert run("in", "nothing", "absent.mp4") == 2
    lines = [x for x in capsys.readouterr().err.splitlines() if x.startswith("Skipped")]
    causes = {"cut": "cut short", "empty": "is empty", "page": "cannot be opened"}
    causes |= {
        "one.": "too short",
        "sound": "no video",
        "nothing": "no videos",
        "absent": "No such",
    }
    assert len(lines) == len(causes)
    assert all(any(name in x and cause in x for x in lines) for name, cause in causes.items())
    assert outputs() == sorted(f"{Path(name).stem}.npz" for name in NAMES)
    assert len(outputs(".csv")) == len(outputs(".png")) == len(NAMES)
    for name in NAMES:
        assert_holds(f"{Path(name).stem}.npz", Path("in", name))


@pytest.mark.parametrize(
    "name", [*NAMES[1:5], os.fsdecode(b"\xe9\n.mkv"), "x" * 251 + ".mkv"], ids=ascii
)
def test_a_name_stays_text_in_the_table_and_the_plot(run, name, monkeypatch):
    monkeypatch.setattr(motion, "plot", plot)
    write_video(Path(name).absolute(), 4, seed=0)
    assert run("--", name) == 0
    with Path("out", *outputs(".csv")).open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    Image.open(Path("out", *outputs(".png"))).verify()
    shown = name if name.isprintable() else "\\udce9\\n.mkv"
    assert [(x["video"], float(x["end_s"])) for x in rows] == [
        (f"./{shown}", t) for t in (0.5, 1, 1.5)
    ]
    with np.load(Path("out", *outputs())) as file:
        expected = small_model().probes["object"](file["residual"])[:, 0]
    np.testing.assert_allclose([float(x["object_right"]) for x in rows], expected, atol=1e-5)


def test_equal_stems_never_overwrite_each_other_in_one_run_or_two(run):
    videos = [Path(x) for x in ("a/clip.mkv", "b/clip.mkv", "b/CLIP.webm", "c/clip.mkv")]
    for i, video in enumerate(videos):
        write_video(video, 3 + i, seed=i)
    assert run(*videos[:3]) == run(videos[3]) == 0
    before = snapshot(Path("out"))
    assert run(*videos[::-1], videos[0]) == 0 and snapshot(Path("out")) == before
    sources = {Path(str(np.load(Path("out", x))["source"])): x for x in outputs()}
    assert len(sources) == 4 and sources[videos[0].resolve()] == "clip.npz"
    for video in videos:
        assert_holds(sources[video.resolve()], video)


def test_a_second_run_does_only_what_changed(run, monkeypatch):
    for i in range(3):
        write_video(Path(f"in/sub/{i}.mkv"), 4, seed=i)
    Path("in/images").mkdir()
    for t, frame in enumerate(sdm_jax.read_video("in/sub/0.mkv", size=None)[0]):
        Image.fromarray(frame).save(f"in/images/{t}.png")
    options = ["--window=3", "--source-fps=2"]
    assert run("in", *options, model=without_probes()) == 0
    assert not outputs(".csv")
    write_video(Path("in/sub/1.mkv"), 6, seed=9)
    Path("in").rename("moved")

    opened, read = [], shots.MarkedVideo
    monkeypatch.setattr(
        shots, "MarkedVideo", lambda x, *a, **k: opened.append(x) or read(x, *a, **k)
    )
    assert run("moved", *options) == 0
    # With a new path and new content it is another video, so the old one's tokens are kept.
    assert opened == [Path("moved/sub/1.mkv")] and len(outputs(".csv")) == len(outputs()) == 5
    assert_holds("images.npz", "moved/images", window=3)
    for _ in range(2):  # Its own plot never becomes a frame.
        assert run("moved/images", "--out=moved/images", *options) == 0
        assert len(np.load("moved/images/images.npz")["times"]) == 4
    write_video(Path("moved/sub/2.mkv"), 7, seed=8)
    assert run("moved", *options) == 0
    assert_holds("sub/2.npz", "moved/sub/2.mkv", window=3)


def test_tokens_that_cannot_be_compared_never_share_a_folder(run, capsys):
    write_video(Path("a.mkv"), 3, seed=0)
    assert run("typo.mkv", "--window=4") == 2 and run("a.mkv") == 0
    before = snapshot(Path("out"))
    assert run("a.mkv", "--window=5") == run("a.mkv", model=random_model(seed=1)) == 2
    said = capsys.readouterr().err
    assert "from another window" in said and "from another model" in said
    assert run("a.mkv", "--window=1") == 2 and snapshot(Path("out")) == before


def test_a_subfolder_of_another_models_tokens_is_neither_reused_nor_compared(run, capsys):
    videos = [write_video(Path(f"in/sub/{i}.mkv"), 3, seed=i) for i in range(2)]
    assert run("in/sub", "--out=out/sub", "--window=2") == 0
    theirs = snapshot(Path("out"))
    assert run("in") == 0 and theirs.items() < snapshot(Path("out")).items()
    videos[1].rename("in/sub/renamed.mkv")
    assert run("in") == 0 and len(outputs()) == 5
    assert main(["similar", "in/sub/0.mkv", "--among=out", "--json"]) == 0
    (only,) = json.loads(capsys.readouterr().out)["nearest"]
    assert_holds(Path(only["tokens"]).relative_to("out"), only["video"])


def test_new_probes_reach_every_video_in_the_folder(run):
    first, second = (write_video(Path(f"{i}.mkv"), 3, seed=i) for i in range(2))
    assert run(first, model=without_probes()) == run(second) == 0
    assert outputs(".csv") == ["0.motion.csv", "1.motion.csv"]


def test_a_huge_frame_is_refused_by_its_header(run, capsys):
    Path("huge.y4m").write_bytes(b"YUV4MPEG2 W9000 H9000 F2:1 Ip A1:1 Cmono\nFRAME\n")
    assert run("huge.y4m") == 2
    assert "9000x9000 is past the limit of 8192" in capsys.readouterr().err


@pytest.mark.parametrize("probes", [True, False])
def test_similar_finds_a_copy_first(tmp_path, monkeypatch, capsys, refusal, probes):
    monkeypatch.chdir(tmp_path)
    model = small_model() if probes else without_probes()
    for i in range(4):
        write_video(Path(f"in/{i}.mkv"), 5, seed=i % 3)
    options = ["--out=out", "--no-plots"]
    assert main(["embed", "in", f"--model={exported(model, tmp_path / 'm')}", *options]) == 0
    for video, by in [("in/0.mkv", "camera"), ("out/0.npz", "object")]:
        capsys.readouterr()
        assert main(["similar", video, "--among=out", f"--by={by}", "--top=2", "--json"]) == 0
        first, second = json.loads(capsys.readouterr().out)["nearest"]
        assert first["video"].endswith("3.mkv") and first["distance"] < 1e-3 < second["distance"]
    new = write_video(Path("new.mkv"), 4, seed=1)  # The folder knows where its model is.
    assert len(nearest(capsys, str(new))[0]) == 4
    other = exported(random_model(seed=1), tmp_path / "other")
    assert "needs the model that" in refusal("similar", new, "--among=out", f"--model={other}")
    assert "embedding.json: is missing" in refusal("similar", "in/0.mkv", "--among=in")


def nearest(capsys, video, *options):
    """The names that `sdm similar` lists, and what it says of the others."""
    capsys.readouterr()
    assert main(["similar", video, "--among=out", "--json", *options]) == 0
    out, err = capsys.readouterr()
    rows = json.loads(out, parse_constant=pytest.fail)["nearest"]
    return sorted(Path(x["video"]).name for x in rows), err


def test_similar_never_answers_for_content_that_is_gone(run, capsys, refusal):
    videos = [write_video(Path(f"in/{i}.mkv"), 3, seed=i) for i in range(6)]
    assert run("in", model=without_probes()) == 0
    videos[1].unlink()
    videos[2].write_text("no longer a video")
    write_video(videos[3], 4, seed=9)
    videos[4].touch()
    assert nearest(capsys, "in/0.mkv")[0] == ["4.mkv", "5.mkv"]
    spoil_tokens("out/5.npz")
    Path("out/shots.index").unlink()
    names, said = nearest(capsys, "in/0.mkv")
    assert names == ["4.mkv"] and all(x in said for x in ("are gone", "have changed", "damaged"))
    assert nearest(capsys, "in/0.mkv", "--keep-missing")[0] == ["1.mkv", "4.mkv"]
    assert nearest(capsys, "out/1.npz")[0] == ["0.mkv", "4.mkv"]
    assert "3.mkv: has changed since it was" in refusal("similar", "out/3.npz", "--among=out")
    write_video(videos[3], 3, seed=4)  # As a query, its new content counts, which is 4.mkv's.
    assert nearest(capsys, "in/3.mkv")[0] == ["0.mkv"]


def spoil_tokens(path):
    arrays = dict(np.load(path))
    np.savez(path, **arrays | dict(primary=arrays["primary"] * np.nan))


def test_a_change_that_keeps_the_size_and_the_sampled_bytes_is_seen(run, refusal):
    Path("images").mkdir()
    pictures = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), np.uint8)
    for t, pixels in enumerate(pictures[:5]):
        Image.fromarray(pixels).save(f"images/{t}.bmp")
    assert run("images", "--source-fps=2") == 0
    Image.fromarray(pictures[5]).save("images/1.bmp")
    assert "has changed" in refusal("similar", "out/images.npz", "--among=out")
    assert run("images", "--source-fps=2") == 0
    assert_holds("images.npz", "images")


def test_outputs_follow_their_videos_and_the_model(run):
    videos = [write_video(Path(f"in/{i}.mkv"), 3, seed=i) for i in range(3)]
    assert run("in") == 0
    whole = snapshot(Path("out"))
    Path("out/0.motion.csv").unlink()
    Path("out/1.motion.png").unlink()
    spoil_tokens("out/2.npz")
    assert run("in") == 0 and snapshot(Path("out")).keys() == whole.keys()
    assert snapshot(Path("out"))[Path("out/0.motion.csv")] == whole[Path("out/0.motion.csv")]
    assert_holds("2.npz", videos[2])

    videos[0].write_text("no longer a video")
    assert run("in") == 2 and not list(Path("out").glob("0.*"))
    write_video(videos[1], 5, seed=7)
    assert run(videos[1], model=without_probes()) == 0
    assert outputs() == ["1.npz", "2.npz"] and not outputs(".csv") + outputs(".png")


def test_tokens_that_are_not_finite_are_never_written(run, capsys):
    params = jax.tree.map(lambda x: x * np.nan, small_model().params)
    broken = dataclasses.replace(small_model(), params=params)
    assert run(write_video(Path("a.mkv"), 3, seed=0), model=broken) == 2
    assert "not finite" in capsys.readouterr().err and not outputs()


def test_a_stream_that_states_no_rate_is_embedded_again_at_another(run):
    with Path("raw.mjpeg").open("wb") as file:
        for pixels in np.random.default_rng(0).integers(0, 256, (9, 32, 32, 3), np.uint8):
            Image.fromarray(pixels).save(file, "JPEG")
    for rate, frames in [(2, 9), (4, 5)]:
        assert run("raw.mjpeg", f"--source-fps={rate}") == 0
        assert len(np.load("out/raw.npz")["times"]) == frames
