"""Lists the shots of a folder that `sdm embed` wrote, for its index."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sdm_jax.embedding import index
from sdm_jax.embedding.folder import Entry, entries, read_manifest, stamps
from sdm_jax.embedding.index import IndexedShot, IndexedVideo
from sdm_jax.errors import UserError, printable
from sdm_jax.files import is_there
from sdm_jax.sdm.tagging import similarity

log = logging.getLogger(__name__)


def write_index(folder: Path) -> None:
    """Reads every entry of the folder, and writes its index anew."""
    index.write(folder, indexed_videos(folder))


def indexed_videos(folder: Path) -> Iterator[tuple[IndexedVideo, list[IndexedShot]]]:
    """Yields each embedded video with its shots. A damaged entry is named and left out."""
    manifest = read_manifest(folder)
    _, probes = stamps(manifest)
    found = [x for x in entries(folder, manifest) if x.probes == probes]
    present = {x for x in found if is_there(x.source)}
    contents = {x.fingerprint for x in present}
    for entry in found:
        if entry not in present and entry.fingerprint in contents:
            continue  # It was renamed and then embedded again.
        try:
            shots = _shots(entry, manifest)
        except UserError as error:
            log.warning("%s", printable(str(error)))
            continue
        name = str(entry.path.relative_to(folder))
        yield IndexedVideo(entry.source, entry.checksum, entry.stat, entry.fingerprint, name), shots


def _shots(entry: Entry, manifest: dict[str, Any]) -> list[IndexedShot]:
    """Splits an entry at its cuts. A transition that spans a cut belongs to no shot."""
    arrays = entry.tokens()
    compared = similarity.compared_arrays(manifest)
    names = [name for name in ("times", *compared.values()) if name not in arrays]
    arrays |= dict(zip(names, entry.arrays(*names), strict=True))
    count = len(arrays["primary"])
    cuts = arrays.get("cuts", np.full(count, np.nan))
    spanning = np.flatnonzero(np.isfinite(cuts))
    rows = itertools.pairwise([-1, *spanning, count])
    times = itertools.pairwise([0.0, *cuts[spanning], arrays["times"][-1]])
    shots = []
    for number, ((before, after), (start, end)) in enumerate(zip(rows, times, strict=True)):
        if after > before + 1:
            own = {of: arrays[name][before + 1 : after] for of, name in compared.items()}
            outlines = {of: similarity.outline(x) for of, x in own.items()}
            shots.append(IndexedShot(number, start, end, outlines))
    return shots
