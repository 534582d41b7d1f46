"""Tells whether a video still holds what was embedded."""

from collections.abc import Sequence
from pathlib import Path

import xxhash

from sdm_jax.data.sources.source import fingerprint, fingerprint_files
from sdm_jax.embedding.folder import Entry
from sdm_jax.embedding.index import IndexedVideo
from sdm_jax.errors import UserError
from sdm_jax.files import is_there
from sdm_jax.video.images import list_images

CHUNK_BYTES = 1 << 22


def stat(files: Sequence[Path]) -> str:
    """Returns a hash of the files' sizes and times of change, or "" if one is missing."""
    try:
        stats = [file.stat() for file in files]
    except OSError:
        return ""
    return fingerprint([(x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in stats])


def checksum(files: Sequence[Path], known: Entry | IndexedVideo | None = None) -> str:
    """Returns a hash of every byte of the files, or "" if one cannot be read.

    Files that have not been touched since the entry `known` was written are not read again.
    """
    if known and known.checksum and known.stat == stat(files):
        return known.checksum
    state = xxhash.xxh3_64()
    try:
        for path in filter(Path.is_file, files):  # Reading a pipe would use it up.
            with path.open("rb") as file:
                while chunk := file.read(CHUNK_BYTES):
                    state.update(chunk)
    except OSError:
        return ""
    return state.hexdigest() if stat(files) else ""


def files_of(video: Path) -> list[Path]:
    """Returns the files that hold a video's content: itself, or a folder's images."""
    try:
        return (video.is_dir() and list_images(video)) or [video]
    except (OSError, UserError):
        return [video]


def has_changed(entry: Entry | IndexedVideo) -> bool:
    """Whether the entry's video is there, and is no longer the one that gave its tokens."""
    if not is_there(video := Path(entry.source)):
        return False
    if entry.checksum:
        return checksum(files_of(video), entry) != entry.checksum
    # The first release kept only a fingerprint. That of a folder depends on a rate, which is lost.
    return video.is_file() and fingerprint_files([video], None) != entry.fingerprint
