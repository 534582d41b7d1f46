"""`sdm embed`: writes each video's motion tokens, and its motion if the model has probes."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sdm_jax.data.sources import source
from sdm_jax.embedding import content, folder, index, library, motion
from sdm_jax.embedding.folder import Entry
from sdm_jax.embedding.inputs import Input, Progress, list_inputs
from sdm_jax.errors import UserError, printable
from sdm_jax.files import write_atomically
from sdm_jax.reporting import terminal
from sdm_jax.sdm.loading import load, location
from sdm_jax.sdm.readout import NEAR_CHANCE, Readout
from sdm_jax.sdm.trained import Encoder
from sdm_jax.tagging.shots import Video, read_videos
from sdm_jax.training.workdir import writing
from sdm_jax.video.reading import applied_rate, check_window

log = logging.getLogger(__name__)


def run(
    videos: Sequence[Path],
    model: str | None,
    out: Path,
    window: int,
    source_fps: float | None,
    no_plots: bool = False,
    dtype: str = "float32",
    listed: Path | None = None,
    cuts: Path | None = None,
) -> int:
    """Embeds every good video and names each bad one. The exit status is 2 if there was one."""
    check_window(window)
    if (out / library.MANIFEST).exists():
        raise UserError(f"{out}: holds the shots of `sdm tag`. Give another --out.")
    if (out / index.INDEX).exists() and not (out / folder.MANIFEST).exists():
        raise UserError(f"{out}: has a {index.INDEX} that is not ours. Give another --out.")
    inputs, problems = list_inputs(videos, listed, cuts)
    encoder = load(model).with_dtype(dtype)
    if not encoder.probes:
        log.info("%s has no probes, so there will be tokens only. `sdm probe` fits them.", model)
    with writing(out, "--out", ".lock"):  # Two runs at once could give one name to two videos.
        job = _Job(encoder, out, window, source_fps, plots=not no_plots)
        job.take_over(location(model))
        with contextlib.closing(Progress(inputs, "Embedding")) as progress:
            todo = job.unfinished(progress)
            for video in read_videos(encoder, todo, source_fps, None, progress.add_frame, window):
                job.finish(video)
        if not (out / index.INDEX).exists():
            with terminal.stage("Writing the index"):
                write_atomically(out / index.INDEX, folder.index_of(out))
    done = len(inputs) - job.failed
    log.info("%d videos are in %s; %d were there already.", done, out, job.skipped)
    return 2 if problems or job.failed else 0


def _describe(readout: Readout) -> dict[str, Any]:
    """Describes a readout for the folder's manifest. Its bias tells one fit from another."""
    columns = [x | dict(near_chance=x["mse"] > NEAR_CHANCE) for x in readout.about["columns"]]
    return readout.about | dict(columns=columns, bias=readout.bias.tolist())


def _tokens(entry: Entry) -> dict[str, np.ndarray] | None:
    """Returns the entry's saved arrays, or None if they are damaged."""
    try:
        return entry.arrays()
    except UserError:
        return None


class _Job:
    """One run of the command: it decides which videos need work, and writes their outputs."""

    def __init__(
        self, encoder: Encoder, out: Path, window: int, source_fps: float | None, plots: bool
    ) -> None:
        self._encoder, self._out, self._source_fps, self._plots = encoder, out, source_fps, plots
        probes = {of: _describe(readout) for of, readout in encoder.probes.items()}
        self._manifest = dict(
            format=folder.FORMAT_VERSION,
            model=encoder.digest,
            window=window,
            probes=probes,
            matching=encoder.config.model.matching,
            dtype=encoder.dtype,
        )
        exists = (out / folder.MANIFEST).exists()
        self._earlier = earlier = folder.read_manifest(out) if exists else self._manifest
        # The first release named a model by its weights alone. Such a folder keeps that name, which
        # its files bear, and is tied to the whole digest from now on.
        tied_to = earlier.get("digest", encoder.digest)
        if (earlier["model"], tied_to) == (encoder.weights_digest, encoder.digest):
            self._manifest = self._manifest | dict(model=earlier["model"], digest=encoder.digest)
        self._model, self._probes = folder.stamps(self._manifest)
        self._places = folder.Places(out, self._model)
        self._pending: dict[Video, Entry] = {}
        self.failed = self.skipped = 0

    def take_over(self, model_path: str | None) -> None:
        """Refuses a folder of tokens that cannot be compared with ours, and applies new probes."""
        out, earlier = self._out, self._earlier
        folder.check_dtype(out, earlier, self._manifest)
        earlier["dtype"] = self._manifest["dtype"]  # The first release did not record it.
        earlier["format"] = self._manifest["format"]
        earlier.pop("model_path", None)  # A model that has only moved is the same model.
        outdated = folder.stamps(earlier) != (self._model, self._probes)
        found = folder.entries(out, earlier) if outdated else []
        for entry in Progress(found, "Updating tables") if found else ():
            if entry.model != self._model:
                what = "window" if earlier["model"] == self._manifest["model"] else "model"
                raise UserError(f"{out}: holds tokens from another {what}. Give another --out.")
            if entry.probes != self._probes and (tokens := _tokens(entry)):
                self._write(entry.source, dataclasses.replace(entry, probes=self._probes), tokens)
        if earlier != self._manifest:
            self._outdate_index()
        folder.write_manifest(out, self._manifest | dict(model_path=model_path))

    def unfinished(self, inputs: Iterable[Input]) -> Iterator[Video]:
        """Yields each video that needs new tokens."""
        for video in inputs:
            rate = applied_rate(video.path, self._source_fps)
            fingerprint, stat = (
                source.fingerprint_files(video.files, rate),
                content.stat(video.files),
            )
            if video.cuts is not None:
                fingerprint = source.fingerprint(fingerprint, video.cuts)
            path = self._places.claim(video.stem, video.source, fingerprint)
            earlier = Entry.read(path)
            checksum = content.checksum(video.files, earlier)
            entry = Entry(
                path, video.source, fingerprint, self._model, self._probes, checksum, stat
            )
            if earlier and self._reuse(earlier, entry, str(video.path)):
                self.skipped += 1
                continue
            if earlier and checksum and content.has_changed(earlier):
                self._outdate_index()
                earlier.remove()  # Even if the new content cannot be decoded.
            self._pending[pending := Video(video.path, video.cuts)] = entry
            yield pending

    def _reuse(self, earlier: Entry, entry: Entry, name: str) -> bool:
        """Whether the earlier tokens still hold. If so, it updates the other outputs."""
        if earlier.fingerprint != entry.fingerprint or earlier.checksum not in ("", entry.checksum):
            return False
        if not (tokens := _tokens(earlier)):
            return False
        wanted = bool(self._encoder.probes)
        plot_is_right = entry.plot.exists() == wanted or (wanted and not self._plots)
        if earlier != entry or entry.table.exists() != wanted or not plot_is_right:
            same = earlier.probes == entry.probes and (
                earlier.source == entry.source or not self._plots
            )
            self._write(name, entry, tokens, keep_plot=same and entry.plot.exists())
        return True

    def finish(self, video: Video) -> None:
        """Writes a video's outputs, or names its error."""
        entry = self._pending.pop(video)
        if video.error:
            self.failed += 1
            log.error("Skipped %s", printable(str(video.error)))
        else:
            self._write(str(video.path), entry, video.arrays)

    def _write(
        self, name: str, entry: Entry, tokens: dict[str, np.ndarray], keep_plot: bool = False
    ) -> None:
        """Writes a video's outputs. The .npz comes last, as it marks the video finished."""
        self._outdate_index()
        probes = {of: x.about for of, x in self._encoder.probes.items()}
        arrays = {name: x for name, x in tokens.items() if name != "object"}
        arrays |= self._encoder.motions(tokens)
        if probes:
            entry.spare_edits(table := motion.table(name, arrays, probes))
            write_atomically(entry.table, table)
        else:
            entry.spare_edits()
            entry.table.unlink(missing_ok=True)
        if not (probes and keep_plot):
            entry.plot.unlink(missing_ok=True)
            if probes and self._plots:
                write_atomically(entry.plot, motion.plot(name, arrays, probes))
        entry.write(**arrays)

    def _outdate_index(self) -> None:
        """Removes the index before any entry changes, so that a kill leaves no stale one."""
        (self._out / index.INDEX).unlink(missing_ok=True)
