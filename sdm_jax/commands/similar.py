"""`sdm similar`: lists the embedded videos whose motion is most like a given one's."""

import logging
import os
from collections.abc import Sequence
from json import dumps
from pathlib import Path

import numpy as np

from sdm_jax.data.sources.notes import Notes
from sdm_jax.data.sources.source import fingerprint_files
from sdm_jax.embedding import content, similarity
from sdm_jax.embedding.folder import Entry, entries, read_manifest, stamps
from sdm_jax.errors import UserError, printable
from sdm_jax.sdm.readout import PROBED_TOKENS

log = logging.getLogger(__name__)


def run(video: Path, among: Path, by: str, top: int, json: bool, keep_missing: bool = False) -> int:
    """Prints the nearest videos, leaving out any that have changed or, unless asked, are gone."""
    manifest = read_manifest(among)
    probe, (_, probes) = manifest["probes"].get(by), stamps(manifest)
    found = _without_renamed([x for x in entries(among, manifest) if x.probes == probes])
    query = _find(video, found, among)
    if not probe:
        log.info("The model had no %s probe, so this compares %s tokens.", by, PROBED_TOKENS[by])
    name = by if probe else PROBED_TOKENS[by]

    outlines, notes = {query: similarity.outline(*query.arrays(name))}, Notes(str(among))
    for entry in (x for x in found if x != query):
        if content.has_changed(entry):
            notes.add("videos left out because they have changed; embed them again", entry.source)
        elif not (keep_missing or Path(entry.source).exists()):
            notes.add("videos left out because they are gone; see --keep-missing", entry.source)
        else:
            try:
                outlines[entry] = similarity.outline(*entry.arrays(name))
            except UserError:
                notes.add("videos left out because their tokens are damaged", entry.source)
    for line in notes.lines():
        log.warning("%s", printable(line))

    scale = [column["deviation"] for column in probe["columns"]] if probe else None
    gaps = similarity.distances(np.stack(list(outlines.values())), 0, scale)
    nearest = sorted(list(zip(outlines, gaps, strict=True))[1:], key=lambda x: x[1])[:top]
    if json:
        rows = [dict(video=x.source, tokens=str(x.path), distance=gap) for x, gap in nearest]
        print(dumps(dict(by=by, compared=name, nearest=rows)))
    else:
        print(*(f"{gap:.3f}  {printable(x.source)}" for x, gap in nearest), sep="\n")
    return 0


def _without_renamed(found: Sequence[Entry]) -> list[Entry]:
    """Drops the old entry of each video that was renamed and then embedded again."""
    live = {x for x in found if Path(x.source).exists()}
    contents = {x.fingerprint for x in live}
    return [x for x in found if x in live or x.fingerprint not in contents]


def _find(video: Path, found: Sequence[Entry], among: Path) -> Entry:
    """Returns the entry of a video, by its own path or its .npz's, or else by its content."""
    path = os.path.realpath(video)
    named = [x for x in found if path in (x.source, os.path.realpath(x.path))]
    for entry in named:
        if not content.has_changed(entry):
            return entry
    checksum = content.checksum(content.files_of(video))
    fingerprint = fingerprint_files([video], None)
    for entry in found:
        if entry.checksum == checksum if entry.checksum else entry.fingerprint == fingerprint:
            return entry
    if named:
        raise UserError(f"{named[0].source}: has changed since it was embedded. Embed it again.")
    raise UserError(f"{video}: is not embedded in {among}. Add it with `sdm embed` first.")
