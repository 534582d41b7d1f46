"""`sdm tag`: splits videos into shots, and says how the camera and the objects move in each."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from sdm_jax.data.sources.source import fingerprint
from sdm_jax.embedding import content, gallery, library, records
from sdm_jax.embedding.index import IndexedVideo
from sdm_jax.embedding.inputs import Input, Progress, list_inputs
from sdm_jax.embedding.library import Line, Record
from sdm_jax.errors import printable
from sdm_jax.files import named_errors, shown_name
from sdm_jax.reporting import terminal
from sdm_jax.sdm.loading import load, location
from sdm_jax.sdm.trained import Encoder
from sdm_jax.tagging.shots import Video, check_can_tag, read_videos
from sdm_jax.video.cuts import Picture
from sdm_jax.video.reading import applied_rate

log = logging.getLogger(__name__)


def run(
    videos: Sequence[Path],
    model: str | None,
    out: Path,
    source_fps: float | None = None,
    no_pictures: bool = False,
    worker: int = 0,
    workers: int = 1,
    dtype: str = "float32",
    listed: Path | None = None,
    cuts: Path | None = None,
) -> int:
    """Tags this worker's share of the videos. Bad ones are named, and give exit status 2."""
    inputs, problems = list_inputs(videos, listed, cuts)
    inputs = [x for x in inputs if not gallery.holds_strips(out, Path(x.source))]
    # By its path alone, so that no video changes workers when others come or go.
    share = [x for x in inputs if int(fingerprint(x.source), 16) % workers == worker]
    check_can_tag(encoder := load(model).with_dtype(dtype))
    if not encoder.config.model.matching:
        log.warning("Tags from a model without matching are rough. Prefer the built-in model.")

    # A readout's bias tells one fit from another.
    probes = {of: dict(bias=x.bias.tolist()) for of, x in encoder.probes.items()}
    manifest = dict(
        model=encoder.digest,
        probes=probes,
        matching=encoder.config.model.matching,
        dtype=encoder.dtype,
        model_path=location(model),
    )
    with named_errors(out, "--out"):
        library.claim(out, manifest)
        gallery.check_replaceable(out)
        progress = Progress(share, "Tagging")
        with library.journal(out) as append, contextlib.closing(progress):
            job = _Job(encoder, out, manifest, append, source_fps, pictures=not no_pictures)
            todo = job.unfinished(progress)
            for video in read_videos(encoder, todo, source_fps, job.draw, progress.add_frame):
                job.finish(video)
        with terminal.stage("Writing the tables"):
            count, shots = gallery.gather(out)
    log.info(
        "%s has %d shots of %d videos; %d were there already. The gallery is %s",
        *(out / library.CSV, shots, count, job.skipped, out / library.GALLERY),
    )
    return 2 if problems or job.failed else 0


class _Job:
    """One run of the command: it decides which videos need work, and records their shots."""

    def __init__(
        self,
        model: Encoder,
        out: Path,
        manifest: dict[str, Any],
        append: Callable[[Record], None],
        source_fps: float | None,
        pictures: bool,
    ) -> None:
        self._model, self._out, self._append = model, out, append
        self._manifest = manifest
        self._source_fps, self._pictures = source_fps, pictures
        self._pending: dict[Video, Record] = {}
        self.failed = self.skipped = 0

    def unfinished(self, inputs: Iterable[Input]) -> Iterator[Video]:
        """Yields each video that has no record yet, under this path or any other."""
        by_path = library.scan(self._out)
        by_content = {(x.video.checksum, x.rate, str(x.cuts)): x for x in by_path.values()}
        for video in inputs:
            own, stat = by_path.get(video.source), content.stat(video.files)
            checksum = content.checksum(video.files, own.video if own else None)
            known, name = IndexedVideo(video.source, checksum, stat), shown_name(video.path)
            rate = applied_rate(video.path, self._source_fps)
            wanted = checksum, rate, str(video.cuts)
            unchanged = own and (own.video.checksum, own.rate, str(own.cuts)) == wanted
            line = own if unchanged else by_content.get(wanted)
            if not (line and checksum) or self._lacks_pictures(line):
                record: Record = dict(content=known, rate=rate, cuts=video.cuts, pictures={})
                self._pending[pending := Video(video.path, video.cuts)] = record
                yield pending
                continue
            self.skipped += 1
            if (line.video, line.name) != (known, name):  # It was moved, copied or touched.
                self._append(line._replace(name=name).read() | dict(content=known))

    def draw(self, video: Video, start: float, pictures: Sequence[Picture]) -> None:
        """Saves the preview of a shot that has just been read."""
        if self._pictures:
            record = self._pending[video]
            # A copy of the video that is cut elsewhere has previews of its own.
            name = record["content"].checksum + (
                "" if record["cuts"] is None else fingerprint(record["cuts"])
            )
            number = len(record["pictures"])
            record["pictures"][start] = gallery.write_strip(self._out, name, number, pictures)

    def finish(self, video: Video) -> None:
        """Records a video's shots, or names its error."""
        record = self._pending.pop(video)
        if video.error:
            self.failed += 1
            gallery.remove_strips(self._out, record["pictures"].values())
            log.error("Skipped %s", printable(str(video.error)))
        else:
            record["pictures"] = [record["pictures"].get(start) for start in video.bounds[:-1]]
            self._append(record | records.record_of(self._model, video, self._manifest))

    def _lacks_pictures(self, line: Line) -> bool:
        saved = line.pictures and all((self._out / name).exists() for name in line.pictures)
        return self._pictures and not saved
