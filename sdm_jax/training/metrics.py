"""Logs metrics to `metrics.jsonl`, TensorBoard and Weights & Biases, with no step twice."""

import contextlib
import importlib.util
import json
import math
import os
import secrets
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from sdm_jax.errors import UserError, first_line
from sdm_jax.files import absolute, copy_tree, in_bucket, optional_upload, write_atomically
from sdm_jax.training import lease

METRICS, TENSORBOARD = "metrics.jsonl", "tensorboard"
SYNC_SECONDS = 30

WANDB_ID_FILE = "wandb_id.txt"  # It lets a resumed run continue its own charts.
WANDB_FINISH_SECONDS = 60  # for the last upload; `wandb sync --include-online` completes one


def read_metrics(workdir: Path) -> list[dict[str, float]]:
    """Returns a run's logged rows in order of step, without any half row that a kill has left."""
    path = workdir / METRICS
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    try:
        return sorted((json.loads(x) for x in lines if x.strip()), key=lambda row: row["step"])
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{path}: has a line that is not a step's row. Delete that line."
        ) from error


class Metrics:
    """Writes a run's logs.

    A bucket cannot append to a file, so the logs of a run in one are kept on a disk and uploaded
    whole at intervals.
    """

    def __init__(self, workdir: Path, start: int) -> None:
        """Forgets the rows after step `start`, which the run is about to repeat."""
        # Imported late, because it imports any PyTorch, which takes seconds. Its SummaryWriter
        # writes from a thread, and blocks for ever once a full disk has ended that.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        self._workdir, self._event = workdir, Event
        kept = [_line(row) for row in read_metrics(workdir) if row["step"] <= start]
        self._remote, self._uploaded, self._copied = in_bucket(workdir), False, -math.inf
        self._folder = Path(tempfile.mkdtemp(prefix="sdm-")) if self._remote else workdir.resolve()
        write_atomically(self._folder / METRICS, b"".join(kept))
        self._file = (self._folder / METRICS).open("ab")
        (self._folder / TENSORBOARD).mkdir(exist_ok=True)
        self._board = EventsWriter(str(self._folder / TENSORBOARD / "events"), f".{os.getpid()}")
        self._board.write_event(
            self._event_at(start + 1, session_log=dict(status=SessionLog.START))
        )

    def write(self, step: int, values: dict[str, float]) -> None:
        """Logs one step's metrics."""
        self._file.write(_line(dict(step=step, **values)))
        self._file.flush()
        scalars = [dict(tag=name, simple_value=value) for name, value in values.items()]
        self._board.write_event(self._event_at(step, summary=dict(value=scalars)))
        if time.monotonic() > self._copied + SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        """Makes the logs durable. Call it before a checkpoint, so that they never lag behind one.

        A failed upload is only a warning, and the next one makes up for it. A lost lease is raised.
        """
        os.fsync(self._file.fileno())
        self._board.flush()
        self._uploaded = False
        lease.confirm(self._workdir)
        if self._remote:
            with optional_upload(self._workdir, f"the logs, which are kept in {self._folder},"):
                copy_tree(self._folder, self._workdir)
                self._uploaded = True
        self._copied = time.monotonic()

    def close(self) -> None:
        with self._file, contextlib.closing(self._board):
            self.sync()
        if self._uploaded:
            shutil.rmtree(self._folder)

    def _event_at(self, step: int, **content: Any) -> Any:
        return self._event(wall_time=time.time(), step=step, **content)


def _line(row: dict[str, float]) -> bytes:
    return json.dumps(row).encode() + b"\n"


def check_wandb_installed(config: ConfigDict) -> None:
    """Raises a UserError if the config names a project, and the library is absent."""
    if config.get("wandb") and not importlib.util.find_spec("wandb"):
        raise UserError("config.wandb: needs its library. Run `pip install 'sdm-jax[wandb]'`.")


class WandbLog:
    """A run in the project that `config.wandb` names, as PROJECT or ENTITY/PROJECT.

    The library reads its other settings, such as WANDB_MODE=offline, from the environment.
    """

    def __init__(self, config: ConfigDict, workdir: Path) -> None:
        import wandb

        self._workdir = workdir
        if not (workdir / WANDB_ID_FILE).exists():
            write_atomically(workdir / WANDB_ID_FILE, secrets.token_hex(8).encode())
        entity, _, project = config.wandb.rpartition("/")
        try:
            self._run = wandb.init(
                entity=entity or None,
                project=project,
                id=(workdir / WANDB_ID_FILE).read_text().strip(),
                name="/".join(absolute(workdir).parts[-2:]),
                dir=tempfile.gettempdir() if in_bucket(workdir) else workdir,
                config=config.to_dict(),
                resume="allow",
                allow_val_change=True,
                settings=wandb.Settings(console="off", finish_timeout=WANDB_FINISH_SECONDS),
            )
        except wandb.Error as error:
            raise UserError(
                f"config.wandb: cannot start a run ({first_line(error)}). Check the name and run "
                "`wandb login`, or set WANDB_MODE=offline."
            ) from error

    def write(self, step: int, values: dict[str, float]) -> None:
        """Logs one step's metrics. The service ignores a step that it has from before a resume."""
        self._run.log(values, step=step, commit=True)

    def close(self) -> None:
        """Ends the run. The library cannot write to a bucket, so its files are copied there now."""
        folder = Path(self._run.dir).parent
        self._run.finish(exit_code=int(sys.exception() is not None))
        if in_bucket(self._workdir):
            with optional_upload(self._workdir, f"the files of Weights & Biases in {folder}"):
                copy_tree(folder, self._workdir / "wandb" / folder.name)
