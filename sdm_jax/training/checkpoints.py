"""Saves Orbax checkpoints asynchronously, and restores them on any number of devices."""

import contextlib
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from sdm_jax.errors import UserError, check_format, first_line, printable
from sdm_jax.files import absolute, in_bucket, is_storage_error

FORMAT_VERSION = 1

# Orbax, TensorStore or a bucket's client would misread these in a path. The words name them.
_ANYWHERE = {
    r"[\ud800-\udfff]": "bytes that are not UTF-8",  # TensorStore cannot take them.
    r"(?<=.)gs:/": 'a name that ends in "gs:"',  # Orbax takes it for the start of a bucket's URL.
}
_ON_A_DISK = {
    r"\\": "a backslash",  # TensorStore takes it for a slash.
    r"\*\*": '"**"',  # Orbax puts the path into a glob.
    r"\.__lock/": 'a name that ends in ".__lock"',  # TensorStore keeps those for itself.
    r"^/(gs|s3|az|hf)/": "/gs, /s3, /az or /hf at its start",  # Orbax takes those for URLs.
}
_IN_A_BUCKET = {
    r"[#?*[]": "one of # ? * [",  # The path is parsed both as a URL and as a glob.
    r"[\x00-\x1f\x7f]": "a control character",  # Parsing a URL drops some of them.
    r"/\.\./": '".."',  # Only some of the clients resolve it.
}


class Checkpoints:
    """A run's checkpoints. Each stores `params` and `optimizer` apart, so the first loads alone."""

    def __init__(self, folder: Path, keep: int | None = None) -> None:
        """Opens the folder, in which saving keeps only the newest `keep` checkpoints.

        Without `keep`, opening changes nothing, so a run can be read while it trains.
        """
        check_for_checkpoints(folder)
        self._folder = absolute(folder)
        options = ocp.CheckpointManagerOptions(
            max_to_keep=keep,
            create=keep is not None,
            cleanup_tmp_directories=keep is not None,
        )
        # OCDBT finds its parts with an unescaped glob. Under a path with "[" in it, it finds none
        # and writes a checkpoint that cannot be restored.
        trees = ocp.StandardCheckpointHandler(use_ocdbt=False)
        handlers = ocp.handlers.create_default_handler_registry(
            about=ocp.JsonCheckpointHandler(), params=trees, optimizer=trees
        )
        self._manager = ocp.CheckpointManager(
            self._folder, options=options, handler_registry=handlers
        )

    @property
    def latest(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, **trees: Any) -> None:
        """Starts to save the named trees, and returns once their arrays are copied.

        If the write then fails, `check` or any later call raises that.
        """
        items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
        checksums = {name: _checksum(tree) for name, tree in trees.items()}
        about = ocp.args.JsonSave(dict(format=FORMAT_VERSION, checksums=checksums))
        with self._writing():
            self._manager.save(step, args=ocp.args.Composite(about=about, **items), force=True)

    def check(self) -> None:
        """Raises UserError if the last write has failed. It never waits for one in progress."""
        with self._writing():
            if not self._manager.is_saving_in_progress():
                self._manager.wait_until_finished()

    def restore(self, step: int, **shapes: Any) -> dict[str, Any]:
        """Reads the named trees of a step, sharded as their `shapes` say, and checks their sums."""
        about = self._read(step, about=ocp.args.JsonRestore())["about"]
        if "format" not in about:
            raise self._damaged(step, "it has no format version")
        check_format(self._folder / str(step), about["format"], FORMAT_VERSION)
        trees = self._read(step, **{k: ocp.args.StandardRestore(x) for k, x in shapes.items()})
        for name, checksum in about.get("checksums", {}).items():
            if name in trees and _checksum(trees[name]) != checksum:
                raise self._damaged(step, f"{name} fails its checksum")
        return trees

    def close(self) -> None:
        """Waits for the last write."""
        with self._writing():
            self._manager.close()

    def _read(self, step: int, **items: Any) -> dict[str, Any]:
        try:
            return dict(self._manager.restore(step, args=ocp.args.Composite(**items)).items())
        except Exception as error:  # Orbax raises a bare Exception for a failed read.
            if re.search("RESOURCE_EXHAUSTED.*(?i:memory|allocat)", str(error)):
                raise RuntimeError(str(error)) from error  # The device is full, the file sound.
            raise self._damaged(step, first_line(error)) from error

    def _damaged(self, step: int, cause: str) -> UserError:
        return UserError(
            f"{self._folder / str(step)}: cannot be restored ({cause}). If it is damaged, move it "
            "away to go back to the checkpoint before it."
        )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # TensorStore reports a failure of the disk or the bucket as a ValueError.
            if not (is_storage_error(error) or isinstance(error, ValueError)):
                raise
            cure = "Check the bucket" if in_bucket(self._folder) else "Make room"
            raise UserError(
                f"{self._folder}: a checkpoint could not be written ({first_line(error)}). {cure} "
                "and run again, which resumes from the last whole one."
            ) from error


def restore_params(folder: Path, step: int, shapes: Any) -> Any:
    """Reads one checkpoint's weights onto this host's first device, without the optimiser's."""
    device = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
    placed = jax.tree.map(lambda x: x.update(sharding=device), shapes)
    with contextlib.closing(Checkpoints(folder)) as checkpoints:
        return checkpoints.restore(step, params=placed)["params"]


def _checksum(tree: Any) -> int:
    """Returns a checksum of a tree, as Orbax keeps none. It is the same on any mesh."""
    # One at a time: independent collectives in flight can deadlock on CPUs.
    sums = [int(_sum_of_bits(x)) for x in jax.tree.leaves(tree)]
    return zlib.crc32(np.array(sums, "<u4").tobytes())


@jax.jit
def _sum_of_bits(x: jax.Array) -> jax.Array:
    return x.view(f"uint{8 * x.itemsize}").sum(dtype=np.uint32)


def check_for_checkpoints(folder: Path) -> None:
    """Raises UserError unless checkpoints can be kept in `folder`, with its links resolved."""
    path = os.fspath(absolute(folder))
    for pattern, words in (_ANYWHERE | (_IN_A_BUCKET if in_bucket(path) else _ON_A_DISK)).items():
        if re.search(pattern, f"{path}/"):
            raise UserError(
                f"{printable(path)}: has {words}, and Orbax cannot write or read checkpoints "
                "under such a path. Rename the folder, or give another --workdir."
            )
