"""Writes format_1.tar.gz, a small sample of everything that the first release saves.

Run it from the root of a checkout of that release, commit 8ac186f:

    python path/to/write_fixtures.py path/to/format_1.tar.gz
"""

import contextlib
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

SDM = [
    "--config=smoke",
    "--workdir=run",
    "--config.model.width=8",
    "--config.features.projection=12",
    "--config.data.root=data",
    "--config.data.videos=videos",
    "--config.data.synthetic.clips=8",
    "--config.data.synthetic.validation_clips=4",
    "--config.probe.synthetic.clips=16",
    "--config.probe.synthetic.test_clips=4",
    "--config.probe.frames=2",
]
SCR4TCH = [
    "--config=scr4tch_smoke",
    "--workdir=scr4tch_run",
    "--config.model.width=8",
    "--config.data.root=scr4tch_data",
    "--config.keep_checkpoints=2",
]


def write(archive):
    import sdm_jax
    from sdm_jax.scr4tch import trained
    from tests.helpers import write_videos

    def sdm(*arguments):
        program = "import sys; sys.path.insert(0, sys.argv.pop(1)); import sdm_jax.main as m; "
        checkout = Path(sdm_jax.__file__).parents[1]
        command = [sys.executable, "-c", program + "sys.exit(m.main())", checkout, *arguments]
        subprocess.run(command, check=True)

    write_videos(Path("videos"), [5] * 6)
    sdm("render", *(x for x in SDM if not x.startswith("--workdir")))
    sdm("train", *SDM)
    sdm("probe", *SDM)
    sdm("export", "--model=run", "--out=export")
    sdm("embed", "videos/00.mkv", "videos/01.mkv", "videos/02.mkv", "--model=run", "--out=tokens")
    sdm("train", *SCR4TCH)

    frames, _ = sdm_jax.read_video("videos/00.mkv", size=16)
    scene = trained.load(Path("scr4tch_run")).infer(frames[:3])
    tokens = np.array(sdm_jax.load("run").encode("videos/00.mkv"))
    np.savez("expected.npz", tokens=tokens, cameras=scene.latents.cameras, masks=scene.masks)

    # These are for people to read, and no program opens them again.
    for pattern in ("*/report.html", "*/tensorboard", "**/events.out.*", "**/__pycache__"):
        for path in list(Path().glob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    with tarfile.open(archive, "w:gz") as file:
        for path in sorted(Path().iterdir()):
            file.add(path)


if __name__ == "__main__":
    sys.path.insert(0, str(Path.cwd()))
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write(target)
