"""Reads and writes files that may be on a disk or, like a run's, in a gs:// bucket."""

import contextlib
import errno
import glob
import hashlib
import io
import logging
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np

from sdm_jax.errors import UserError, first_line, named_damage

RECEIPTS = ".sdm-written"  # This folder has an empty file NAME.HASH for each output beside it.
_BUCKET_CLIENTS = ("gcsfs.", "aiohttp.", "google.auth.", "google.api_core.")

log = logging.getLogger(__name__)


def in_bucket(path: str | Path) -> bool:
    return os.fspath(path).startswith("gs://")


def as_path(path: str | Path) -> Path:
    """Returns a path object for a place on a disk, with `~` expanded, or for a gs:// URL."""
    if not in_bucket(path):
        return Path(path).expanduser()
    import fsspec.config
    from etils import epath

    # Or a file that another host has just written would stay unseen.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs tracebacks of what it raises.
    return cast(Path, epath.Path(path))


def is_there(path: str | Path) -> bool:
    """Whether a local file can be reached. `Path.exists` raises if its folder is closed."""
    return os.path.exists(path)  # noqa: PTH110


def shown_name(path: str | Path) -> str:
    """Starts a relative path with "./", so that no spreadsheet takes =A1 or -2 for a formula."""
    return os.path.join(".", path)  # noqa: PTH118, as a Path would drop the "./".


def absolute(path: Path) -> Path:
    """Resolves a path on a disk. A bucket's path is absolute already."""
    return path if in_bucket(path) else path.resolve()


@contextlib.contextmanager
def on_disk(path: str | Path) -> Iterator[Path]:
    """Yields a local path with the file's content, for libraries that cannot read a bucket."""
    if not in_bucket(path):
        yield Path(path)
        return
    with tempfile.NamedTemporaryFile(buffering=0) as copy:
        Path(copy.name).write_bytes(as_path(path).read_bytes())
        yield Path(copy.name)


def read_tensors(path: str | Path, damaged: str) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    """Returns a safetensors file's metadata and arrays, or raises UserError(`damaged`)."""
    import safetensors.numpy  # A bare accelerator image lacks it.

    with (
        named_damage(damaged, safetensors.SafetensorError),
        on_disk(path) as local,
        safetensors.safe_open(local, framework="numpy") as file,
    ):
        return file.metadata() or {}, safetensors.numpy.load_file(local)


def npz_bytes(**arrays: Any) -> bytes:
    """Returns the content of an uncompressed .npz file."""
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def is_storage_error(error: BaseException) -> bool:
    """Whether a disk or a bucket failed. Most errors of a bucket's clients are not OSErrors."""
    return isinstance(error, OSError) or type(error).__module__.startswith(_BUCKET_CLIENTS)


@contextlib.contextmanager
def named_errors(folder: Path, option: str) -> Iterator[None]:
    """Turns a failure to write under `folder` into a UserError.

    Args:
        folder: The folder that is being written.
        option: The command-line option that gave it, such as "--out", which the message names.
    """
    try:
        yield
    except OSError as error:
        raise UserError(
            f"{error.filename or folder}: {error.strerror or error}. Check that there is room "
            f"and that you may write there, or give another {option}."
        ) from error
    except Exception as error:
        if not is_storage_error(error):
            raise
        raise UserError(
            f"{folder}: a request to the bucket failed ({first_line(error)}). Check the network "
            "and your credentials, and run the same command again."
        ) from error


@contextlib.contextmanager
def optional_upload(folder: Path, what: str) -> Iterator[None]:
    """Turns a bucket's failure into a warning, for files that a run can go on without."""
    try:
        yield
    except Exception as error:
        if not (in_bucket(folder) and is_storage_error(error)):
            raise
        log.warning("%s: %s could not be uploaded (%s).", folder, what, first_line(error))


def copy_tree(source: Path, target: Path) -> None:
    """Copies every file under the local folder `source`, each of them atomically."""
    for path in filter(Path.is_file, source.rglob("*")):
        write_atomically(target / path.relative_to(source), path.read_bytes())


def write_atomically(path: Path, data: bytes, shared: bool = False) -> None:
    """Writes a file so that a crash at any moment leaves all its old bytes or all the new ones.

    Args:
        path: The file, whose folders are made if they are missing.
        data: Its whole content.
        shared: Whether other processes may write the same path at the same time. The last one wins.
    """
    if in_bucket(path):  # An object appears only once it is whole.
        path.write_bytes(data)
        return
    with _staged(path, data, shared) as partial:
        partial.replace(path)


def check_unedited(path: Path, unrecorded: Callable[[bytes], bool] = lambda _: False) -> None:
    """Raises UserError if `path` holds anything that `write_output` did not put there.

    Args:
        path: An output on a disk, which need not exist.
        unrecorded: Judges the content of a file that has no receipts, as from an older version.
    """
    if not path.exists():
        return
    if path.is_file():
        if _receipt(path, data := path.read_bytes()).exists():
            return
        receipts = (path.parent / RECEIPTS).glob(f"{glob.escape(path.name)}.{'?' * 16}")
        if not any(receipts) and unrecorded(data):
            record_output(path, data)
            return
    raise UserError(
        f"{path}: was edited, or is not ours, and would be replaced. Move it away, or give "
        "another --out."
    )


def write_output(path: Path, data: bytes) -> None:
    """Writes a file that users may edit, unless they have. Several workers may do so at once."""
    check_unedited(path)
    record_output(path, data)
    write_atomically(path, data, shared=True)


def record_output(path: Path, data: bytes) -> None:
    """Notes that this content of `path` is ours."""
    (path.parent / RECEIPTS).mkdir(parents=True, exist_ok=True)
    _receipt(path, data).touch()


def _receipt(path: Path, data: bytes) -> Path:
    return path.parent / RECEIPTS / f"{path.name}.{hashlib.sha256(data).hexdigest()[:16]}"


def write_once(path: Path, data: bytes) -> None:
    """Writes a file on a disk unless it exists. Of several processes, the first one wins."""
    with _staged(path, data, shared=True) as partial, contextlib.suppress(FileExistsError):
        try:
            path.hardlink_to(partial)
        except FileExistsError:
            raise
        except OSError:  # The file system has no hard links.
            try:
                _write_through(path, data, "xb")
            except OSError as error:
                if error.errno != errno.ESTALE:  # A mounted bucket tells the loser so.
                    raise


@contextlib.contextmanager
def _staged(path: Path, data: bytes, shared: bool) -> Iterator[Path]:
    """Gives a temporary file with `data` beside `path`, and afterwards syncs their folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A lone writer always takes the same name, and so replaces whatever a kill has left.
    partial = path.with_name(f"{uuid.uuid4().hex if shared else path.name}.partial")
    try:
        _write_through(partial, data, "wb")
        yield partial
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _write_through(path: Path, data: bytes, mode: str) -> None:
    """Writes a file and waits until its bytes have reached the disk."""
    with path.open(mode) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
