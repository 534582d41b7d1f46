"""Keeps the cuts of a store's videos, as the numbers of the frames that begin a new shot.

Each process writes files of its own, so nothing here takes a lock. A video whose cuts were lost is
only decoded again.
"""

import contextlib
import json
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from ml_collections import ConfigDict

from sdm_jax.data.shards import COMMIT_SECONDS, EXTRACT
from sdm_jax.data.sources.source import Source
from sdm_jax.data.store import Table
from sdm_jax.errors import check_format, named_damage
from sdm_jax.files import write_atomically

FORMAT_VERSION = 1
CUTS = "cuts"  # This folder lies in a source's folder.


def are_wanted(config: ConfigDict, source: Source) -> bool:
    """Returns whether the config leaves out those of the source's clips that span a cut."""
    return config.data.get("skip_cuts", False) and source.marks_cuts


def read(source_folder: Path) -> dict[str, list[int]]:
    """Returns the cuts of every video that has been searched for them, by fingerprint."""
    cuts: dict[str, list[int]] = {}
    for path in sorted((source_folder / CUTS).glob("*.json")):
        with named_damage(f"{path}: is damaged. Delete it, and run {EXTRACT}."):
            content = json.loads(path.read_bytes())
            check_format(path, content["format"], FORMAT_VERSION)
            cuts |= {key: [int(x) for x in found] for key, found in content["cuts"].items()}
    return cuts


def of_table(table: Table) -> dict[int, list[int]]:
    """Returns the cuts of those of a table's videos that have any, by row."""
    cuts = read(table.store.folder / table.source)
    return {row: cuts[key] for row, key in enumerate(table.fingerprints) if cuts.get(key)}


@contextlib.contextmanager
def writing(source_folder: Path) -> Iterator[Callable[[str, list[int]], None]]:
    """Gives a function that takes a video's fingerprint and cuts, and saves them before long."""
    unsaved: dict[str, list[int]] = {}
    deadline = time.monotonic() + COMMIT_SECONDS

    def save() -> None:
        nonlocal deadline
        if unsaved:
            content = json.dumps(dict(format=FORMAT_VERSION, cuts=unsaved)).encode()
            write_atomically(source_folder / CUTS / f"{uuid.uuid4().hex}.json", content)
            unsaved.clear()
        deadline = time.monotonic() + COMMIT_SECONDS

    def add(fingerprint: str, cuts: list[int]) -> None:
        unsaved[fingerprint] = cuts
        if time.monotonic() >= deadline:
            save()

    yield add
    save()
