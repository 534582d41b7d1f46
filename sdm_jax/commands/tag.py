"""`sdm tag`: splits videos into shots, and says how the camera and the objects move in each."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from sdm_jax.data.sources.source import fingerprint
from sdm_jax.embedding import content, gallery, library, records, tables
from sdm_jax.embedding.index import IndexedVideo
from sdm_jax.embedding.inputs import Input, list_inputs
from sdm_jax.embedding.library import Line, Record
from sdm_jax.errors import printable
from sdm_jax.files import named_errors, shown_name
from sdm_jax.reporting import heartbeat
from sdm_jax.reporting.progress import Progress
from sdm_jax.sdm.loading import load, location
from sdm_jax.sdm.tagging import similarity
from sdm_jax.sdm.tagging.shots import Shot, SplitVideo, check_can_tag, split_videos
from sdm_jax.sdm.trained import Encoder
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
) -> int:
    """Tags this worker's share of the videos. Bad ones are named, and give exit status 2."""
    with heartbeat.stage("Listing the videos"):
        inputs, problems = list_inputs(videos)
    for line in problems:
        log.error("Skipped %s", printable(line))
    inputs = [x for x in inputs if not gallery.holds_strips(out, Path(x.source))]
    # By its path alone, so that no video changes workers when others come or go.
    share = [x for x in inputs if int(fingerprint(x.source), 16) % workers == worker]
    check_can_tag(encoder := load(model).with_dtype(dtype))
    if not encoder.model.matching:
        log.warning("Tags from linear probes are rough. The built-in model's are far better.")

    # A readout's bias tells one fit from another.
    probes = {of: dict(bias=x.bias.tolist()) for of, x in encoder.probes.items()}
    manifest = dict(
        model=encoder.digest,
        probes=probes,
        matching=encoder.model.matching,
        dtype=encoder.dtype,
        model_path=location(model),
    )
    with named_errors(out, "--out"):
        library.claim(out, manifest)
        tables.check_replaceable(out)
        progress = Progress(share, "Tagging")
        with library.journal(out) as append, contextlib.closing(progress):
            job = _Job(encoder, out, manifest, append, source_fps, pictures=not no_pictures)
            paths = job.unfinished(progress)
            for video in split_videos(encoder, paths, source_fps, job.draw, progress.add_frame):
                job.finish(video)
        with heartbeat.stage("Writing the tables"):
            count, shots = tables.gather(out)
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
        self._compared = similarity.compared_arrays(manifest)
        self._source_fps, self._pictures = source_fps, pictures
        self._pending: dict[Path, Record] = {}
        self.failed = self.skipped = 0

    def unfinished(self, inputs: Iterable[Input]) -> Iterator[Path]:
        """Yields each video that has no record yet, under this path or any other."""
        by_path = library.scan(self._out)
        by_content = {(x.video.checksum, x.rate): x for x in by_path.values()}
        for video in inputs:
            own, stat = by_path.get(video.source), content.stat(video.files)
            checksum = content.checksum(video.files, own.video if own else None)
            known, name = IndexedVideo(video.source, checksum, stat), shown_name(video.path)
            rate = applied_rate(video.path, self._source_fps)
            unchanged = own and (own.video.checksum, own.rate) == (checksum, rate)
            line = own if unchanged else by_content.get((checksum, rate))
            if not (line and checksum) or self._lacks_pictures(line):
                self._pending[video.path] = dict(content=known, rate=rate, pictures={})
                yield video.path
                continue
            self.skipped += 1
            if (line.video, line.name) != (known, name):  # It was moved, copied or touched.
                self._append(line._replace(name=name).read() | dict(content=known))

    def draw(self, video: SplitVideo, shot: Shot) -> None:
        """Saves the picture of a shot that has just been read."""
        if self._pictures:
            record = self._pending[video.path]
            place = record["content"].checksum, len(record["pictures"])
            name = gallery.write_strip(self._out, *place, shot.frames, video.aspect)
            record["pictures"][shot] = name

    def finish(self, video: SplitVideo) -> None:
        """Records a video's shots, or names its error."""
        record = self._pending.pop(video.path)
        if video.error:
            self.failed += 1
            gallery.remove_strips(self._out, record["pictures"].values())
            log.error("Skipped %s", printable(str(video.error)))
        else:
            record["pictures"] = [record["pictures"].get(shot) for shot in video.shots]
            self._append(record | records.record_of(self._model, video, self._compared))

    def _lacks_pictures(self, line: Line) -> bool:
        saved = line.pictures and all((self._out / name).exists() for name in line.pictures)
        return self._pictures and not saved
