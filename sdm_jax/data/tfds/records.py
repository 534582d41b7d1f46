"""Random access to the records of a TFRecord or an ArrayRecord file."""

import contextlib
import functools
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

import google_crc32c
from array_record.python.array_record_module import ArrayRecordReader

from sdm_jax.errors import UserError

Record = Callable[[], bytes]  # Calling it reads one record, and is safe from any thread.

# A TFRecord is its length, the checksum of that, its bytes, and their checksum.
_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")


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
