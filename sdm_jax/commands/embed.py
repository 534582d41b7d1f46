"""`sdm embed`: writes each video's motion tokens, and its motion if the model has probes."""

import dataclasses
import itertools
import logging
import operator
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from sdm_jax.data.sources.source import fingerprint_files
from sdm_jax.data.video import applied_rate, iter_frames
from sdm_jax.embedding import content, folder, motion
from sdm_jax.embedding.folder import Entry
from sdm_jax.embedding.inputs import Input, list_inputs
from sdm_jax.errors import UserError, printable
from sdm_jax.files import write_atomically
from sdm_jax.sdm.loading import load
from sdm_jax.sdm.readout import NEAR_CHANCE, PROBED_TOKENS, Readout, check_finite
from sdm_jax.sdm.trained import Encoder, Motion
from sdm_jax.sdm.windows import check_window
from sdm_jax.training.workdir import writing

log = logging.getLogger(__name__)


def run(
    videos: Sequence[Path], model: str | None, out: Path, window: int, source_fps: float | None
) -> int:
    """Embeds every good video and names each bad one. The exit status is 2 if there was one."""
    check_window(window)
    inputs, problems = list_inputs(videos)
    for line in problems:
        log.error("Skipped %s", printable(line))
    encoder = load(model)
    if not encoder.probes:
        log.info("%s has no probes, so there will be tokens only. `sdm probe` fits them.", model)
    with writing(out, "--out", ".lock"):  # Two runs at once could give one name to two videos.
        job = _Job(encoder, out, window, source_fps)
        job.take_over()
        with tqdm(desc="Embedding", unit="frame", mininterval=1, disable=None) as bar:
            rows = encoder.stream_many(job.unfinished(inputs, bar), window)
            for (video, entry), group in itertools.groupby(rows, operator.itemgetter(0)):
                job.finish(video, entry, [row for _, row in group])
    done = len(inputs) - len(job.failed)
    log.info("%d videos are in %s; %d were there already.", done, out, job.skipped)
    return 2 if problems or job.failed else 0


def _describe(readout: Readout) -> dict[str, Any]:
    """Describes a readout for the folder's manifest. Its bias tells one fit from another."""
    columns = [x | dict(near_chance=x["mse"] > NEAR_CHANCE) for x in readout.about["columns"]]
    return readout.about | dict(columns=columns, bias=readout.bias.tolist())


def _tokens(entry: Entry) -> Motion | None:
    """Returns the entry's saved tokens, or None if they are damaged."""
    try:
        return Motion(*entry.arrays(*Motion._fields))
    except UserError:
        return None


class _Job:
    """One run of the command: it decides which videos need work, and writes their outputs."""

    def __init__(self, encoder: Encoder, out: Path, window: int, source_fps: float | None) -> None:
        self._encoder, self._out, self._source_fps = encoder, out, source_fps
        probes = {of: _describe(readout) for of, readout in encoder.probes.items()}
        self._manifest = dict(
            format=folder.FORMAT_VERSION, model=encoder.digest, window=window, probes=probes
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

    def take_over(self) -> None:
        """Refuses a folder of tokens that cannot be compared with ours, and applies new probes."""
        out, earlier = self._out, self._earlier
        for entry in folder.entries(out, earlier) if earlier != self._manifest else []:
            if entry.model != self._model:
                what = "window" if earlier["model"] == self._manifest["model"] else "model"
                raise UserError(f"{out}: holds tokens from another {what}. Give another --out.")
            if tokens := _tokens(entry):
                self._write(entry.source, dataclasses.replace(entry, probes=self._probes), tokens)
        folder.write_manifest(out, self._manifest)

    def unfinished(
        self, inputs: Sequence[Input], bar: tqdm
    ) -> Iterator[tuple[tuple[Input, Entry], Iterator[np.ndarray]]]:
        """Yields each video that needs new tokens, with its future entry and its frames."""
        for i, video in enumerate(inputs, 1):
            bar.set_postfix_str(f"video {i} of {len(inputs)}", refresh=False)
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
                earlier.remove()  # Even if the new content cannot be decoded.
            yield (video, entry), self._frames(video, bar)

    def _reuse(self, earlier: Entry, entry: Entry, name: str) -> bool:
        """Whether the earlier tokens still hold. If so, it updates the other outputs."""
        if earlier.fingerprint != entry.fingerprint or earlier.checksum not in ("", entry.checksum):
            return False
        if not (tokens := _tokens(earlier)):
            return False
        wanted = bool(self._encoder.probes)
        if earlier != entry or any(x.exists() != wanted for x in (entry.table, entry.plot)):
            self._write(name, entry, tokens)
        return True

    def finish(self, video: Input, entry: Entry, rows: Sequence[Motion]) -> None:
        """Writes a video's outputs, unless it failed after its first frames."""
        if video.path not in self.failed:
            self._write(str(video.path), entry, Motion(*map(np.stack, zip(*rows, strict=True))))

    def _frames(self, video: Input, bar: tqdm) -> Iterator[np.ndarray]:
        fps, size = (self._encoder.config.features[key] for key in ("fps", "image_size"))
        try:
            count = 0
            for frame in iter_frames(video.path, fps, size, source_fps=self._source_fps):
                count += 1
                bar.update()
                yield frame
            if count < 2:
                raise UserError(
                    f"{video.path}: is too short. A token needs two frames, {1 / fps:g} s apart."
                )
        except UserError as error:
            self.failed.add(video.path)
            log.error("Skipped %s", printable(str(error)))

    def _write(self, name: str, entry: Entry, tokens: Motion) -> None:
        """Writes a video's outputs. The .npz comes last, as it marks the video finished."""
        probes = self._encoder.probes
        times = np.arange(len(tokens.primary) + 1) / self._encoder.config.features.fps
        motions = {of: x(getattr(tokens, PROBED_TOKENS[of])) for of, x in probes.items()}
        if motions:
            check_finite(np.hstack(list(motions.values())))
            shown = (name, times, motions, {of: x.about for of, x in probes.items()})
            write_atomically(entry.table, motion.table(*shown))
            write_atomically(entry.plot, motion.plot(*shown))
        else:
            entry.table.unlink(missing_ok=True)
            entry.plot.unlink(missing_ok=True)
        entry.write(**tokens._asdict(), times=times, **motions)
