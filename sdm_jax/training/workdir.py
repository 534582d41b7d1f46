"""Manages a run's folder: its record, its lock, and what a resumed run may change."""

import contextlib
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import xxhash
from ml_collections import ConfigDict

from sdm_jax.config import add_later_keys, chosen_keys, flatten
from sdm_jax.config.models import MODELS
from sdm_jax.errors import MALFORMED, UserError, check_format
from sdm_jax.files import in_bucket, named_errors, write_atomically
from sdm_jax.training import hosts
from sdm_jax.training.lease import lease
from sdm_jax.training.metrics import METRICS

FORMAT_VERSION = 1
RECORD, CHECKPOINTS = "run.json", "checkpoints"
ANOTHER = "give another --workdir"

log = logging.getLogger(__name__)


def read_record(workdir: Path, model: str) -> dict[str, Any]:
    """Reads and checks the run.json that `write_record` wrote for a run of `model`."""
    path = workdir / RECORD
    try:
        record = json.loads(path.read_bytes())
        version, found = int(record["format"]), record["model"]
    except (FileNotFoundError, NotADirectoryError) as error:
        raise UserError(
            f"{workdir}: has no {RECORD}. Give the work directory of a run of `sdm train`."
        ) from error
    except (OSError, *MALFORMED) as error:
        raise UserError(f"{path}: is not the record of a run. Restore it, or {ANOTHER}.") from error
    if found != model:
        raise UserError(f"{workdir}: holds a run of {found}, not of {model}. Give another folder.")
    check_format(path, version, FORMAT_VERSION)
    if field := _malformed_field(record):
        raise UserError(f"{path}: {field} is missing or damaged. Restore the file, or {ANOTHER}.")
    if record.get("settings") not in (None, _settings_checksum(record["config"])):
        log.warning(
            "%s: the model's settings were edited after training, so it no longer computes what "
            "it learned. Restore the file.",
            path,
        )
    add_later_keys(record["config"])
    return record


def _malformed_field(record: dict[str, Any]) -> str | None:
    """Returns the name of a field that the record lacks or holds as another type, if any."""
    for name, kind in dict(config=dict, data=dict, devices=int).items():
        if not isinstance(record.get(name), kind):
            return name
    if not all(isinstance(x, dict) and "share" in x for x in record["data"].values()):
        return "data"
    schema, fields = MODELS[record["model"]].schema, flatten(record)
    missing = [name for name in schema.record_fields if name not in fields]
    missing += [f"config.{key}" for key in schema.malformed_keys(flatten(record["config"]))]
    return missing[0] if missing else None


def _settings_checksum(config: dict[str, Any]) -> str:
    """Returns a hash of the settings without which a model's weights make no sense."""
    settings = [config.get(group) for group in ("model", "features", "parts")]
    return xxhash.xxh3_64_hexdigest(json.dumps(settings, sort_keys=True).encode())


def write_record(workdir: Path, model: str, config: ConfigDict, **facts: Any) -> None:
    """Writes run.json, with the model's name, the config and any further JSON `facts`."""
    record = dict(format=FORMAT_VERSION, model=model, config=config.to_dict(), **facts)
    record["settings"] = _settings_checksum(config.to_dict())
    write_atomically(workdir / RECORD, json.dumps(record, indent=2).encode())


def saved_step(workdir: Path) -> int:
    """Returns the step of the newest whole checkpoint, or 0 if there is none."""
    steps = (workdir / CHECKPOINTS).glob("*")
    # A bucket cannot rename a folder, so Orbax marks a whole checkpoint there with a file.
    names = (x.name for x in steps if not in_bucket(x) or (x / "commit_success.txt").exists())
    return max(map(int, filter(str.isdecimal, names)), default=0)


def identity(workdir: Path) -> tuple[bytes, bool]:
    """Returns the folder's record as it is stored, and whether its run has got as far as a step."""
    paths = workdir / RECORD, workdir / METRICS
    record, metrics = (x.read_bytes() if x.exists() else b"" for x in paths)
    return record, bool(metrics or saved_step(workdir))


def earlier_run(workdir: Path, model: str) -> dict[str, Any] | None:
    """Returns the record of the run to resume, or None if no run has got as far as a step."""
    _, begun = identity(workdir)
    if not (workdir / RECORD).exists():
        if begun or any((workdir / CHECKPOINTS).glob("*")):
            raise UserError(f"{workdir}: holds another program's run, with no {RECORD}; {ANOTHER}.")
        return None
    record = read_record(workdir, model)
    return record if begun else None


def keep_stored_values(config: ConfigDict, record: dict[str, Any]) -> None:
    """Gives the config a resumed run's values of `kept_keys`, where the user has chosen none."""
    if keys := MODELS[record["model"]].schema.kept_keys:
        stored, chosen = flatten(record["config"]), chosen_keys(config)
        config.update_from_flattened_dict({key: stored[key] for key in keys if key not in chosen})


def changes(record: dict[str, Any], config: ConfigDict) -> list[tuple[str, Any, Any]]:
    """Lists each key whose value differs from a run's, with its old and its new value."""
    old, new = flatten(record["config"]), json.loads(json.dumps(flatten(config)))
    return [(key, old[key], x) for key, x in new.items() if old.get(key, x) != x]


def check_fixed(
    workdir: Path, record: dict[str, Any], config: ConfigDict, fixed: Sequence[str]
) -> None:
    """Refuses a change to any key or group of keys in `fixed`."""
    for key, old, new in changes(record, config):
        if key in fixed or key.partition(".")[0] in fixed:
            raise UserError(
                f"{workdir}: holds a run with config.{key}={old}, not {new}. "
                f"Change it back to resume, or {ANOTHER}."
            )


def check_data(workdir: Path, old: dict[str, Any], new: dict[str, Any], allowed: bool) -> None:
    """Refuses to resume if a source differs between two records, unless that is `allowed`."""
    names = sorted(old["data"].keys() | new["data"].keys())
    changed = [name for name in names if old["data"].get(name) != new["data"].get(name)]
    if changed and not allowed:
        raise UserError(
            f"{workdir}: the videos or the share of {' and '.join(changed)} have changed since "
            f"this run began. Accept that with --config.data.allow_changes=true, or {ANOTHER}."
        )


@contextlib.contextmanager
def writing(workdir: Path, option: str = "--workdir", lock: str = "lock") -> Iterator[None]:
    """Locks a folder against other runs. Only the job's first process holds the lock.

    Args:
        workdir: The folder, which is made if it is missing.
        option: The command-line option that gave it, which messages name.
        lock: The name of the lock's file.
    """
    with named_errors(workdir, option), contextlib.ExitStack() as stack:
        try:
            if hosts.is_first():
                stack.enter_context(lease(workdir / lock))
        except BlockingIOError as error:
            raise UserError(
                f"{workdir}: another run is using it. Stop that, or give another {option}."
            ) from error
        yield
