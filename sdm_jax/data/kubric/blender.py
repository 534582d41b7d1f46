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
    """The settings with which Blender renders, and the means to start it."""

    python: Path  # the interpreter of Kubric's environment
    size: int
    fps: float
    samples: int  # rays per pixel
    denoise: bool
    threads: int  # 0 means one per core.

    @contextlib.contextmanager
    def start(self) -> Iterator[Callable[[KubricScene, Path], None]]:
        """Starts the worker process, and yields a function that renders a scene into a folder.

        That function returns once the scene is written.
        """
        if not shutil.which(self.python):
            raise UserError(
                f"{self.python}: Kubric's environment is not there. Run `make kubric` and then "
                "`sdm render` in the project's folder, or set config.data.kubric.python."
            )
        with (
            tempfile.TemporaryFile("w+", errors="replace") as log,
            # Without -I, our modules beside the worker would shadow any of the same name.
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
                # If the worker has died, the missing answer below reports it.
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.write(f"{job}\n".encode())
                answer = process.stdout.readline().decode(errors="replace")
                if not answer:
                    status = process.wait()
                    log.seek(0)
                    last = log.read().strip().rpartition("\n")[2]
                    answer = f"it stopped with status {status} after {last!r}"
                if answer.strip():
                    raise UserError(_failure_message(self.python, scene, answer.strip()))

            yield render

    def job(self, scene: KubricScene, folder: Path) -> dict[str, Any]:
        """Returns what the worker needs to render a scene, in Kubric's conventions."""
        asset_split = "test" if scene.split == "test" else "train"
        body = scene.body
        return dict(
            folder=str(folder),
            threads=self.threads,
            size=self.size,
            fps=self.fps,
            flags=dict(
                split=scene.split,
                objects_split=asset_split,
                backgrounds_split=asset_split,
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


def _failure_message(python: Path, scene: KubricScene, cause: str) -> str:
    used = (scene.background, scene.body and scene.body.mesh)
    files = " and ".join(str(path) for path in used if isinstance(path, Path))
    return (
        f"{python}: Blender failed ({cause}). "
        + (f"Check {files}, or rebuild" if files else "Rebuild")
        + " the environment with `make -B kubric`. Finished scenes are kept."
    )
