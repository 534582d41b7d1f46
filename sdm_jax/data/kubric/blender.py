"""Starts Blender in Kubric's environment, and hands it one scene after another."""

import contextlib
import dataclasses
import json
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sdm_jax.data.kubric.motion import camera_to_kubric, to_quaternions
from sdm_jax.data.kubric.recipe import KubricScene
from sdm_jax.data.synthetic.recipe import FOCAL_LENGTH
from sdm_jax.errors import UserError

WORKER = Path(__file__).with_name("worker.py")


@dataclasses.dataclass(frozen=True)
class Blender:
    python: Path
    size: int
    fps: float
    samples: int
    denoise: bool
    threads: int  # 0 is one per core

    @contextlib.contextmanager
    def start(self) -> Iterator[Callable[[KubricScene, Path], None]]:
        """Gives a function that renders a scene into a folder, and returns when it is written."""
        if not shutil.which(self.python):
            raise UserError(
                f"{self.python}: Kubric's environment is not there. Run `make kubric` and then "
                "`sdm render` in the project's folder, or set config.data.kubric.python."
            )
        with (
            tempfile.TemporaryFile("w+", errors="replace") as log,
            # Isolated, or our modules beside the worker would hide any of the same name.
            subprocess.Popen(
                [self.python, "-I", WORKER],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            ) as process,
        ):

            def render(scene: KubricScene, folder: Path) -> None:
                assert process.stdin and process.stdout
                job = json.dumps(self.job(scene, folder), default=np.ndarray.tolist)
                with contextlib.suppress(BrokenPipeError):  # The missing answer tells of it.
                    process.stdin.write(f"{job}\n".encode())
                if not (answer := process.stdout.readline().decode(errors="replace")):
                    status = process.wait()
                    log.seek(0)
                    last = log.read().strip().rpartition("\n")[2]
                    answer = f"it stopped with status {status} after {last!r}"
                if answer.strip():
                    raise UserError(_failure(self.python, scene, answer.strip()))

            yield render

    def job(self, scene: KubricScene, folder: Path) -> dict[str, Any]:
        """What the worker needs to know, in Kubric's conventions."""
        side, body = "test" if scene.split == "test" else "train", scene.body
        return dict(
            folder=str(folder),
            threads=self.threads,
            size=self.size,
            fps=self.fps,
            flags=dict(
                split=scene.split,
                objects_split=side,
                backgrounds_split=side,
                seed=scene.seed,
                samples=self.samples,
                denoise=self.denoise,
            ),
            camera=dict(camera_to_kubric(scene.camera_to_world), focal_length=FOCAL_LENGTH),
            background=scene.background and str(scene.background),
            body=body
            and dict(
                mesh=str(body.mesh),
                sides=body.sides,
                quaternion=to_quaternions(body.rotation),
                positions=body.positions,
            ),
        )


def _failure(python: Path, scene: KubricScene, cause: str) -> str:
    used = (scene.background, scene.body and scene.body.mesh)
    files = " and ".join(str(path) for path in used if isinstance(path, Path))
    return (
        f"{python}: Blender failed ({cause}). "
        + (f"Check {files}, or rebuild" if files else "Rebuild")
        + " the environment with `make -B kubric`. Finished scenes are kept."
    )
