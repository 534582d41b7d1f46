"""`sdm embed`: writes each video's motion tokens, and its motion if the model has probes."""

import contextlib
import dataclasses
import itertools
import logging
import operator
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sdm_jax.data.prefetching import prefetched
from sdm_jax.data.sources.source import fingerprint_files
from sdm_jax.embedding import content, embedded, folder, index, library, motion
from sdm_jax.embedding.folder import Entry
from sdm_jax.embedding.inputs import Input, list_inputs
from sdm_jax.errors import UserError, printable
from sdm_jax.files import write_atomically
from sdm_jax.reporting import heartbeat
from sdm_jax.reporting.progress import Progress
from sdm_jax.sdm.loading import load, location
from sdm_jax.sdm.readout import NEAR_CHANCE, PROBED_TOKENS, Readout, check_finite
from sdm_jax.sdm.tagging.shots import too_short
from sdm_jax.sdm.trained import Encoder, Motion
from sdm_jax.sdm.windows import check_window
from sdm_jax.training.workdir import writing
from sdm_jax.video.cuts import MarkedVideo
from sdm_jax.video.reading import applied_rate

log = logging.getLogger(__name__)


def run(
    videos: Sequence[Path],
    model: str | None,
    out: Path,
    window: int,
    source_fps: float | None,
    no_plots: bool = False,
    dtype: str = "float32",
) -> int:
    """Embeds every good video and names each bad one. The exit status is 2 if there was one."""
    check_window(window)
    if (out / library.MANIFEST).exists():
        raise UserError(f"{out}: holds the shots of `sdm tag`. Give another --out.")
    if (out / index.INDEX).exists() and not (out / folder.MANIFEST).exists():
        raise UserError(f"{out}: has a {index.INDEX} that is not ours. Give another --out.")
    with heartbeat.stage("Listing the videos"):
        inputs, problems = list_inputs(videos)
    for line in problems:
        log.error("Skipped %s", printable(line))
    encoder = load(model).with_dtype(dtype)
    if not encoder.probes:
        log.info("%s has no probes, so there will be tokens only. `sdm probe` fits them.", model)
    with writing(out, "--out", ".lock"):  # Two runs at once could give one name to two videos.
        job = _Job(encoder, out, window, source_fps, plots=not no_plots)
        job.take_over(location(model))
        progress = Progress(inputs, "Embedding")
        decoding = prefetched(job.unfinished(progress))
        with contextlib.closing(progress), contextlib.closing(decoding):
            rows = encoder.stream_many(decoding, window)
            for pending, group in itertools.groupby(rows, operator.itemgetter(0)):
                tokens = []
                for _, row in group:
                    tokens.append(row)
                    progress.add_frame()
                job.finish(pending, tokens)
        if not (out / index.INDEX).exists():
            with heartbeat.stage("Writing the index"):
                embedded.write_index(out)
    done = len(inputs) - len(job.failed)
    log.info("%d videos are in %s; %d were there already.", done, out, job.skipped)
    return 2 if problems or job.failed else 0


def _describe(readout: Readout) -> dict[str, Any]:
    """Describes a readout for the folder's manifest. Its bias tells one fit from another."""
    columns = [x | dict(near_chance=x["mse"] > NEAR_CHANCE) for x in readout.about["columns"]]
    return readout.about | dict(columns=columns, bias=readout.bias.tolist())


def _tokens(entry: Entry) -> dict[str, np.ndarray] | None:
    """Returns the entry's saved tokens and any cuts, or None if they are damaged."""
    try:
        return entry.tokens()
    except UserError:
        return None


class _Pending(NamedTuple):
    """A video that is being embedded."""

    video: Input
    entry: Entry
    cuts: list[float | None]  # `MarkedFrame.cut` of each frame that has been decoded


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
            matching=encoder.model.matching,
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
        self.failed: set[Path] = set()
        self.skipped = 0

    def take_over(self, model_path: str | None) -> None:
        """Refuses a folder of tokens that cannot be compared with ours, and applies new probes."""
        out, earlier = self._out, self._earlier
        folder.check_dtype(out, earlier, self._manifest)
        earlier["dtype"] = self._manifest["dtype"]  # The first release did not record it.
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

    def unfinished(
        self, inputs: Iterable[Input]
    ) -> Iterator[tuple[_Pending, Iterator[np.ndarray]]]:
        """Yields each video that needs new tokens, with its frames."""
        for video in inputs:
            rate = applied_rate(video.path, self._source_fps)
            fingerprint, stat = fingerprint_files(video.files, rate), content.stat(video.files)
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
            pending = _Pending(video, entry, [])
            yield pending, self._frames(pending)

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

    def finish(self, pending: _Pending, rows: Sequence[Motion]) -> None:
        """Writes a video's outputs, unless it failed after its first frames."""
        if pending.video.path not in self.failed:
            primary, residual = np.array(rows).swapaxes(0, 1)
            cuts = np.array(pending.cuts[1:], float)  # None becomes NaN.
            tokens = dict(primary=primary, residual=residual, cuts=cuts)
            self._write(str(pending.video.path), pending.entry, tokens)

    def _frames(self, pending: _Pending) -> Iterator[np.ndarray]:
        path = pending.video.path
        fps, size = self._encoder.config.features.fps, self._encoder.config.features.image_size
        try:
            for frame, cut in MarkedVideo(path, fps, size, self._source_fps):
                pending.cuts.append(cut)
                yield frame
            if len(pending.cuts) < 2:
                raise too_short(path, fps)
        except UserError as error:
            self.failed.add(path)
            log.error("Skipped %s", printable(str(error)))

    def _write(
        self, name: str, entry: Entry, tokens: dict[str, np.ndarray], keep_plot: bool = False
    ) -> None:
        """Writes a video's outputs. The .npz comes last, as it marks the video finished."""
        self._outdate_index()
        probes = self._encoder.probes
        times = np.arange(len(tokens["primary"]) + 1) / self._encoder.config.features.fps
        motions = {of: x(tokens[PROBED_TOKENS[of]]) for of, x in probes.items()}
        shown = (name, times, motions, {of: x.about for of, x in probes.items()})
        if motions:
            check_finite(np.hstack(list(motions.values())))
            entry.spare_edits(table := motion.table(*shown, tokens.get("cuts")))
            write_atomically(entry.table, table)
        else:
            entry.spare_edits()
            entry.table.unlink(missing_ok=True)
        if not (motions and keep_plot):
            entry.plot.unlink(missing_ok=True)
            if motions and self._plots:
                write_atomically(entry.plot, motion.plot(*shown, tokens.get("cuts")))
        entry.write(**tokens, times=times, **motions)

    def _outdate_index(self) -> None:
        """Removes the index before any entry changes, so that a kill leaves no stale one."""
        (self._out / index.INDEX).unlink(missing_ok=True)
