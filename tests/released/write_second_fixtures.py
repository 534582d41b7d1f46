"""Writes second.tar.xz, a small sample of everything that the second release (0.2.0) saves.

Run it from the root of a checkout of that release, commit 7e7eebb:

    python path/to/write_second_fixtures.py path/to/second.tar.xz
"""

import contextlib
import dataclasses
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

SDM = {
    **{"model.matching": True, "model.warping": True, "steps": 6, "keep_checkpoints": 1},
    **{"features.brightness": 2, "features.projection": 12},
    **{"data.root": "data", "data.videos": "videos", "data.mix": "world,videos"},
    **{"data.skip_cuts": True, "data.world.clips": 8, "data.world.validation_clips": 4},
    **{"data.world.frames": 3, "readouts.fit": True, "readouts.clips": 16},
    **{"readouts.test_clips": 8, "readouts.simulated": 64, "readouts.steps": 4},
    **{"probe.tasks": "world_camera", "probe.frames": 2},
    **{"probe.world.clips": 16, "probe.world.test_clips": 4},
}
SCR4TCH = {"model.width": 8, "data.root": "scr4tch_data", "keep_checkpoints": 1}
TFDS = {
    **{"data.root": "tfds_data", "data.tfds.export": "tfds"},
    **{"data.synthetic.clips": 4, "data.synthetic.validation_clips": 1},
}


def write_small_export():
    """As `sdm export --without-backbone` does, which needs a published backbone."""
    import sdm_jax
    from sdm_jax.export import folder
    from tests.models import random_model

    backbone = sdm_jax.load_backbone("facebook/dinov2-small", blocks=(0,))
    features = dict(backbone=backbone.name, blocks=(0,), image_size=28, projection=8)
    overrides = {f"features.{key}": x for key, x in features.items()} | {"model.width": 8}
    model = dataclasses.replace(random_model(overrides, backbone.vit), backbone=backbone)
    folder.write(model, Path("small_export"), with_backbone=False)
    Path("small_digest.txt").write_text(model.digest)


def write(archive):
    import jax
    import pytest
    from tests.data.kubric import fakes
    from tests.data.test_cuts import two_shots

    import sdm_jax
    from sdm_jax.main import main
    from sdm_jax.scr4tch import trained
    from tests.helpers import flags, write_frames, write_videos

    def sdm(*arguments):
        assert main(list(arguments)) == 0

    write_videos(Path("videos"), [4] * 11)
    write_frames(Path("videos/cut.mkv"), [x[::4, ::4].copy() for x in two_shots(6, 6)], 2)
    rows = (f"{x.name},{'ab'[i % 2]}\n" for i, x in enumerate(sorted(Path("videos").iterdir())))
    Path("labels.csv").write_text("video,label\n" + "".join(rows))
    for command in ("train", "probe"):
        sdm(command, "--config=smoke", "--workdir=run", *flags(SDM))
    sdm("render", "--config=smoke", *flags(SDM | {"data.root": "rendered"}))
    sdm("export", "--model=run", "--out=export")
    sdm("embed", "videos/00.mkv", "videos/cut.mkv", "--model=run", "--out=tokens", "--no-plots")
    sdm("tag", "videos/00.mkv", "videos/cut.mkv", "--model=run", "--out=tags")
    sdm("probe", "--labels=labels.csv", "--model=export", "--out=probe")
    sdm("label", "videos", "--probe=probe", "--out=predicted.csv")
    sdm("train", "--config=scr4tch_smoke", "--workdir=scr4tch_run", *flags(SCR4TCH))
    sdm("export", "--model=scr4tch_run", "--out=scr4tch_export")
    sdm("reconstruct", "videos/00.mkv", "--model=scr4tch_export", "--out=scene")
    write_small_export()
    sdm("render", "--config=smoke", *flags(TFDS))
    sdm("probe", "--config=scr4tch_smoke", "--workdir=scr4tch_run", *flags(SCR4TCH))
    with pytest.MonkeyPatch.context() as patch:
        fakes.replace_blender(patch)
        kubric = fakes.overrides("kubric_data", clips=4)
        sdm("render", "--config=smoke", *flags(kubric))

    model, weights = sdm_jax.load("run"), jax.tree.leaves(trained.load(Path("scr4tch_run")).params)
    motion = model.encode("videos/00.mkv")
    expected = dict(digest=model.digest, tokens=np.array(motion).tolist())
    expected["camera"] = model.probes["camera"](motion.primary).tolist()
    expected["scr4tch"] = [float(np.abs(x).sum()) for x in weights]
    Path("expected.json").write_text(json.dumps(expected))

    # These are for people and other programs, and ours never opens them again.
    unread = "*/report.html */tensorboard **/__pycache__ scene/[dgm]* scene/*.png scene/*.html"
    for pattern in [*unread.split(), "scene/*.mp4", "tfds_data"]:
        for path in list(Path().glob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    with tarfile.open(archive, "w:xz") as file:
        for path in sorted(Path().iterdir()):
            file.add(path)


if __name__ == "__main__":
    sys.path.insert(0, str(Path.cwd()))
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write(target)
