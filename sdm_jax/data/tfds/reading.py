"""Gives a prepared TFDS dataset, such as MOVi-E or DAVIS, as a source of videos.

TFDS's own readers need TensorFlow for TFRecord files and for MOVi's `Video` feature, so the records
are parsed here. Their nested features have flat keys, such as `camera/positions`.
"""

import contextlib
import dataclasses
import functools
import io
import json
import logging
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
import xxhash
from array_record.python.array_record_module import ArrayRecordReader
from google.protobuf.message import DecodeError
from ml_collections import ConfigDict
from PIL import Image
from tensorflow_datasets.proto import tf_example_pb2
from tqdm import tqdm

from sdm_jax.data.sources.source import (
    Source,
    Video,
    fingerprint,
    fingerprint_files,
    unassign_if_none_held_out,
)
from sdm_jax.errors import UserError, named_damage
from sdm_jax.labels import Label
from sdm_jax.scenes.kubric.output import Motion
from sdm_jax.video import images
from sdm_jax.video.reading import pick_by_time
from sdm_jax.video.sizes import Size

Record = Callable[[], bytes]  # Calling it reads one record, and is safe from any thread.

# A TFRecord is its length, the checksum of that, its bytes, and their checksum.
_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")

INFO = "dataset_info.json"
FORMATS = ("tfrecord", "array_record")
# These datasets store no frame rate, so it is looked up by the start of the dataset's name.
RATES = dict(movi=12.0, davis=24.0)

# These are in the order of the arguments of `Motion.from_kubric`.
_POSE_KEYS = (
    "camera/positions",
    "camera/quaternions",
    "instances/positions",
    "instances/quaternions",
)

log = logging.getLogger(__name__)


def list_records(path: Path, file_format: str) -> list[Record]:
    """Returns a function for each record of a file that reads it. No record is read yet."""
    with _reading(path):
        if file_format == "array_record":
            with _open_array_record(path) as reader:
                count = reader.num_records()
            return [functools.partial(_read_array_record, path, i) for i in range(count)]
        return [functools.partial(_read_tfrecord, path, *span) for span in _spans(path)]


def _spans(path: Path) -> Iterator[tuple[int, int]]:
    """Yields the start and length of each record in a TFRecord file, from the headers alone."""
    with path.open("rb") as file:
        while header := file.read(_HEADER.size):
            length, checksum = _HEADER.unpack(header)
            _verify_checksum(header[:8], checksum)
            yield file.tell(), length
            file.seek(length + _FOOTER.size, 1)


def _read_tfrecord(path: Path, start: int, length: int) -> bytes:
    with _reading(path), path.open("rb") as file:
        file.seek(start)
        record = file.read(length)
        _verify_checksum(record, *_FOOTER.unpack(file.read(_FOOTER.size)))
        return record


def _verify_checksum(data: bytes, stored: int) -> None:
    crc = google_crc32c.value(data)
    if ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF != stored:  # the format's masking
        raise ValueError("a checksum is wrong")


def _read_array_record(path: Path, index: int) -> bytes:
    with _reading(path), _open_array_record(path) as reader:
        return reader.read([index])[0]


@contextlib.contextmanager
def _open_array_record(path: Path) -> Iterator[ArrayRecordReader]:
    reader = ArrayRecordReader(str(path), "readahead_buffer_size:0,max_parallelism:0")
    with contextlib.closing(reader):  # Closing raises whatever kept it from opening.
        yield reader


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Reports any failure to read `path` as a UserError."""
    try:
        yield
    except (OSError, RuntimeError, ValueError, struct.error) as error:
        raise UserError(
            f"{path}: is unreadable, cut short or damaged ({error}). Fetch or prepare it again."
        ) from error


class Shard(NamedTuple):
    """One file of a dataset, which should hold `length` records."""

    split: str
    path: Path
    length: int


@dataclasses.dataclass(frozen=True)
class Example:
    """One video of a dataset, with its frames still encoded."""

    place: str  # its file and number, for messages
    name: str
    fps: float
    images: Sequence[bytes]  # [T], each a PNG or JPEG file
    motion: Motion | None  # It is None unless the record has Kubric's poses.

    def frames(self, fps: float, size: Size) -> Iterator[np.ndarray]:
        """Yields the video's frames as uint8 [H, W, 3], resampled to `fps`."""
        timed = ((t / self.fps, file) for t, file in enumerate(self.images))
        for file in pick_by_time(timed, fps):
            fault = f"{self.place}: has a frame that is no image. Prepare the dataset again."
            with named_damage(fault, Image.DecompressionBombError):
                image = Image.open(io.BytesIO(file)).convert("RGB")
            yield np.array(images.resize_image(image, size))


@dataclasses.dataclass
class Dataset(Source):
    """A prepared dataset on disk, as a source. Make one with `Dataset.open`.

    The videos of every split but `train` are held out. One that has poses gets its label from them.
    """

    title: str  # the dataset's own name
    file_format: str
    shards: Sequence[Shard]  # only those whose files exist
    fps: float  # With 0, the rate comes from each record, or else from RATES.
    name: str = "tfds"

    @classmethod
    def open(cls, folder: Path, fps: float = 0.0) -> "Dataset":
        """Opens a prepared dataset. Part of one will do: a warning counts the absent shards.

        Args:
            folder: The folder that holds dataset_info.json.
            fps: The frame rate of its videos, or 0 to use the dataset's own.

        Raises:
            UserError: If the folder is not a dataset in one of `FORMATS`, has no training shard, or
                is YouTube-VOS, whose videos test a probe.
        """
        advice = (
            f"Give config.data.tfds.folder the folder with {INFO}, such as movi_e/256x256/1.0.0."
        )
        try:
            info = json.loads((folder / INFO).read_bytes())
            name, file_format = info["name"], info.get("fileFormat") or "tfrecord"
            listed = []
            for split in info["splits"]:
                stem = f"{name}-{split['name']}.{file_format}"
                for i, length in enumerate(lengths := split.get("shardLengths", [])):
                    file = f"{stem}-{i:05d}-of-{len(lengths):05d}"
                    listed.append(Shard(split["name"], folder / file, int(length)))
        except OSError as error:
            raise UserError(f"{folder / INFO}: {error.strerror}. {advice}") from error
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{folder / INFO}: describes no dataset ({error!r}). {advice}"
            ) from error
        if name.startswith("youtube_v"):
            raise UserError(
                f"{folder}: holds videos that test the YouTube-VOS probe, so it cannot be trained "
                "on. Give config.data.tfds.folder another dataset."
            )
        if file_format not in FORMATS:
            raise UserError(f"{folder}: is in {file_format}. Prepare it as {' or '.join(FORMATS)}.")
        shards = [shard for shard in listed if shard.path.is_file()]
        if not any(shard.split == "train" for shard in shards):
            raise UserError(
                f"{folder}: has no file such as {name}-train.{file_format}-00000-of-NNNNN. "
                "Fetch or prepare the dataset's train split."
            )
        if absent := sorted(set(listed) - set(shards)):
            counts = len(absent), len(listed), absent[0].path.name
            log.warning("%s: lacks %d of its %d files, such as %s", folder, *counts)
        return cls(name, file_format, shards, fps)

    @functools.cached_property
    def stamp(self) -> str:
        files = [(x.path.name, fingerprint_files([x.path])) for x in self.shards]
        return fingerprint(files, self.fps)

    def videos(self) -> list[Video]:
        return self._listing

    @functools.cached_property
    def _listing(self) -> list[Video]:
        """Lists the videos. It reads every record once, since the name and label are inside it."""
        videos = [
            self._video(shard.split, f"{shard.path}, record {i}", record)
            for shard in tqdm(self.shards, "list tfds", unit="file", disable=None)
            for i, record in enumerate(self.records(shard))
        ]
        return unassign_if_none_held_out(videos)

    def _video(self, split: str, place: str, record: Record) -> Video:
        def frames(fps: float, size: Size) -> Iterator[np.ndarray]:
            return self.parse(record(), place).frames(fps, size)

        example = self.parse(record(), place)
        content = fingerprint(xxhash.xxh3_64_hexdigest(b"".join(example.images)), example.fps)
        return Video(
            name=f"{split}/{example.name or content}",
            fingerprint=content,
            frames=frames,
            label=example.motion.label if example.motion else Label.UNLABELLED,
            held_out=split != "train",
        )

    def records(self, shard: Shard) -> list[Record]:
        """Returns a reader for each record of a shard, after checking that none is missing."""
        records = list_records(shard.path, self.file_format)
        if len(records) != shard.length:
            raise UserError(
                f"{shard.path}: holds {len(records)} records, but {INFO} says {shard.length}. "
                "Fetch or prepare it again."
            )
        return records

    def parse(self, record: bytes, place: str) -> Example:
        """Parses the bytes of a record. `place` says where it came from, for error messages."""
        with named_damage(f"{place}: is no TFDS example. Prepare the dataset again.", DecodeError):
            features = tf_example_pb2.Example.FromString(record).features.feature

        def values(key: str) -> Any:
            kind = key in features and features[key].WhichOneof("kind")
            return list(getattr(features[key], kind).value) if kind else []

        files = values("video") or values("video/frames")
        if not (files and isinstance(files[0], bytes)):
            raise UserError(
                f"{place}: has no images under `video` or `video/frames`. Give "
                "config.data.tfds.folder a dataset with the features of MOVi or DAVIS."
            )
        fps = self._rate(values("metadata/frame_rate"), place)
        motion = None
        if values("camera/positions"):
            try:
                motion = Motion.from_kubric(fps, *map(values, _POSE_KEYS))
            except ValueError as error:
                raise UserError(
                    f"{place}: its poses are not MOVi's ({error}). Prepare the dataset again."
                ) from error
        name = b"".join(values("metadata/video_name")).decode(errors="replace")
        return Example(place, name, fps, files, motion)

    def _rate(self, stored: Sequence[float], place: str) -> float:
        """Returns the first known frame rate: the user's, the record's, or the dataset's usual."""
        usual = [rate for start, rate in RATES.items() if self.title.startswith(start)]
        for rate in (self.fps, *stored, *usual):
            if rate > 0:
                return rate
        raise UserError(f"{place}: has no frame rate. Give it as config.data.tfds.fps.")


def from_config(config: ConfigDict) -> Source:
    options = config.data.tfds
    if not options.folder:
        raise UserError(
            f"config.data.mix: names tfds. Give a prepared dataset's folder, the one with {INFO}, "
            "as config.data.tfds.folder."
        )
    return Dataset.open(Path(options.folder).expanduser(), options.fps)
