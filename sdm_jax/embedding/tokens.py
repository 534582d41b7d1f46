"""Keeps the folder that `sdm embed` writes, with an .npz, a table and a plot for each video."""

import copy
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from tqdm import tqdm

from sdm_jax.data.sources.source import fingerprint, fingerprint_files
from sdm_jax.embedding import folder, index, motion
from sdm_jax.embedding.folder import EMBEDDED, INDEX, Manifest, Origin
from sdm_jax.embedding.inputs import Input, Save
from sdm_jax.errors import UNREADABLE, UserError, named_damage, printable
from sdm_jax.files import is_there, npz_bytes, write_atomically
from sdm_jax.sdm.trained import Encoder
from sdm_jax.tagging.shots import Arrays

MAX_STEM_BYTES = 200  # leaves room for suffixes in a name of 255

log = logging.getLogger(__name__)


class Entry(NamedTuple):
    """One embedded video: the path of its .npz, and what that file says about itself."""

    path: Path
    origin: Origin
    model: str  # the two `stamps`
    probes: str

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Reads an entry without its arrays, or returns None if the file is not an entry."""
        try:
            with np.load(path, allow_pickle=False) as file:
                origin = Origin._make(str(file.get(x, "")) for x in Origin._fields)
                return cls(path, origin, str(file["model"]), str(file["probes"]))
        except UNREADABLE:
            return None

    @property
    def table(self) -> Path:
        return self.path.with_suffix(".motion.csv")

    @property
    def plot(self) -> Path:
        return self.path.with_suffix(".motion.png")

    def arrays(self) -> Arrays | None:
        """Reads the tokens, and what is saved with them. Damage is named, and gives None."""
        damaged = f"{self.path}: is damaged, so its video must be embedded again."
        try:
            with named_damage(damaged), np.load(self.path) as file:
                later = {x: file[x] for x in ("cuts", "steps", "object") if x in file}
                needed = ("primary", "residual", "times")
                return later | {x: np.asarray_chkfinite(file[x]) for x in needed}
        except UserError:
            log.warning("%s", printable(damaged))
            return None

    def write(self, arrays: Arrays) -> None:
        """Writes the .npz with these arrays, atomically."""
        about: dict[str, Any] = self.origin._asdict() | dict(model=self.model, probes=self.probes)
        del about["tokens"]
        write_atomically(self.path, npz_bytes(format=folder.FORMAT_VERSION, **about | arrays))

    def replace_table(self, table: bytes | None) -> None:
        """Writes or deletes the table. One that is newer than the .npz was edited, and is kept."""
        if self.table.is_file() and self.table.read_bytes() != table:
            changed = self.table.stat().st_mtime_ns
            if not self.path.exists() or changed > self.path.stat().st_mtime_ns:
                kept = self.table.rename(self.table.with_suffix(f".edited-{changed // 10**6}.csv"))
                log.warning("%s is not as we wrote it, so it is kept as %s.", self.table, kept.name)
        if table:
            write_atomically(self.table, table)
        else:
            self.table.unlink(missing_ok=True)


def stamps(manifest: Manifest) -> tuple[str, str]:
    """Returns two digests: one of the model and window, and one of the probes."""
    probes = copy.deepcopy(manifest["probes"])
    for probe in probes.values():
        for column in probe.get("columns", ()):
            column.pop("near_chance", None)  # It follows from the rest, and was added later.
    return fingerprint(manifest["model"], manifest["window"]), fingerprint(probes)


def entries(out: Path, manifest: Manifest) -> list[Entry]:
    """Lists the entries of the manifest's model and window. A subfolder may hold others."""
    model, _ = stamps(manifest)
    return [x for x in map(Entry.read, sorted(out.rglob("*.npz"))) if x and x.model == model]


def index_of(out: Path) -> bytes:
    """Reads every entry, and returns the folder's index. A damaged entry is named and left out."""
    _, probes = stamps(manifest := folder.read_manifest(out))
    found = [x for x in entries(out, manifest) if x.probes == probes]
    present = {x.origin.fingerprint for x in found if is_there(x.origin.source)}

    def videos() -> Iterator[tuple[Origin, list[index.IndexedShot]]]:
        for entry in found:
            if entry.origin.fingerprint in present and not is_there(entry.origin.source):
                continue  # It was renamed and then embedded again.
            if arrays := entry.arrays():
                cuts = arrays.get("cuts", np.empty(0))
                bounds = [0.0, *np.unique(cuts[np.isfinite(cuts)]), arrays["times"][-1]]
                origin = entry.origin._replace(tokens=str(entry.path.relative_to(out)))
                yield origin, index.outlined(arrays, bounds, manifest)

    return index.encode(videos())


class TokenFolder:
    """Takes a folder over for one run, which must hold its lock.

    It refuses tokens that cannot be compared with the model's, and applies new probes to the rest.
    """

    def __init__(self, out: Path, model: Encoder, manifest: Manifest, plots: bool) -> None:
        self._out, self._encoder, self._plots = out, model, plots
        self._claimed: set[str] = set()  # without case, as some file systems compare names
        earlier = folder.earlier_manifest(out, EMBEDDED, manifest, [INDEX]) or manifest
        # The first release named a model by its weights alone. Such a folder keeps that name, which
        # its files bear, and is tied to the whole digest from now on.
        tied_to = earlier.get("digest", model.digest)
        if (earlier["model"], tied_to) == (model.weights_digest, model.digest):
            manifest = manifest | dict(model=earlier["model"], digest=model.digest)
        self._model, self._probes = stamps(manifest)
        if stamps(earlier) != stamps(manifest):
            for entry in tqdm(entries(out, earlier), "Updating tables", delay=1, mininterval=1):
                if entry.model != self._model:
                    what = "window" if earlier["model"] == manifest["model"] else "model"
                    raise UserError(f"{out}: holds tokens from another {what}. Give another --out.")
                if entry.probes != self._probes and (tokens := entry.arrays()):
                    self._write(entry.origin.source, entry._replace(probes=self._probes), tokens)
            self._outdate_index()
        write_atomically(out / EMBEDDED, json.dumps(manifest, indent=1).encode())

    def unfinished(self, video: Input, rate: float | None) -> Save | None:
        """Returns what saves a video's new tokens, or None if the earlier ones still hold."""
        content = fingerprint_files(folder.files_of(video.path), rate)
        content = content if video.cuts is None else fingerprint(content, video.cuts)
        earlier = Entry.read(path := self._place(video, content))
        origin = Origin.of(video.path, earlier.origin if earlier else None)
        entry = Entry(path, origin._replace(fingerprint=content), self._model, self._probes)
        if earlier and self._reuse(earlier, entry, str(video.path)):
            return None
        if earlier and origin.checksum and earlier.origin.has_changed():
            self._outdate_index()  # Its outputs go, even if the new content cannot be decoded.
            earlier.replace_table(None)
            earlier.path.unlink()
            earlier.plot.unlink(missing_ok=True)
        return lambda read: self._write(str(video.path), entry, read.arrays)

    def _place(self, video: Input, content: str) -> Path:
        """Returns a path for a video's .npz that no other has, in this run or an earlier one.

        That is STEM.npz, unless another video has it. Then a hash of the video's path is added. One
        that has moved is recognised by its fingerprint, `content`.
        """
        name = os.fsencode(video.stem.name)[:MAX_STEM_BYTES].decode(errors="ignore") or "video"
        plain = self._out / video.stem.parent / f"{name}.npz"
        hashed = plain.with_name(f"{name}-{fingerprint(video.source, self._model)[:10]}.npz")
        free = str(plain).casefold() not in self._claimed and not hashed.exists()
        if free and plain.exists():
            entry = Entry.read(plain)
            theirs = entry.origin if entry and entry.model == self._model else Origin("", "", "")
            moved = theirs.fingerprint == content and not is_there(theirs.source)
            free = moved or theirs.source == video.source
        self._claimed.add(str(path := plain if free else hashed).casefold())
        return path

    def _reuse(self, earlier: Entry, entry: Entry, name: str) -> bool:
        """Whether the earlier tokens still hold. If so, it updates the other outputs."""
        was, now = earlier.origin, entry.origin
        same = was.fingerprint == now.fingerprint and was.checksum in ("", now.checksum)
        if not (same and (tokens := earlier.arrays())):
            return False
        wanted = bool(self._encoder.probes)
        plot_is_right = entry.plot.exists() == wanted or (wanted and not self._plots)
        if earlier != entry or entry.table.exists() != wanted or not plot_is_right:
            same = earlier.probes == entry.probes and (was.source == now.source or not self._plots)
            self._write(name, entry, tokens, keep_plot=same and entry.plot.exists())
        return True

    def _write(self, name: str, entry: Entry, tokens: Arrays, keep_plot: bool = False) -> None:
        """Writes a video's outputs. The .npz comes last, as it marks the video finished."""
        self._outdate_index()
        probes = {of: x.about for of, x in self._encoder.probes.items()}
        arrays = {name: x for name, x in tokens.items() if name != "object"}
        arrays |= self._encoder.motions(tokens)
        entry.replace_table(motion.table(name, arrays, probes) if probes else None)
        if not (probes and keep_plot):
            entry.plot.unlink(missing_ok=True)
            if probes and self._plots:
                write_atomically(entry.plot, motion.plot(name, arrays, probes))
        entry.write(arrays)

    def _outdate_index(self) -> None:
        """Removes the index before any entry changes, so that a kill leaves no stale one."""
        (self._out / INDEX).unlink(missing_ok=True)
