"""What the folders of `sdm embed` and `sdm tag` share: a manifest, and each video's origin.

The manifest ties a folder to one model. An origin tells whether a video still holds what was read
of it. Neither needs JAX, so `sdm similar` starts quickly.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import xxhash

from sdm_jax.data.sources.source import fingerprint, fingerprint_files
from sdm_jax.errors import UserError, check_format, named_damage
from sdm_jax.files import is_there
from sdm_jax.sdm.readout import NEAR_CHANCE
from sdm_jax.video.images import list_images

if TYPE_CHECKING:
    from sdm_jax.sdm.trained import Encoder

FORMAT_VERSION = 2
EMBEDDED, TAGGED = "embedding.json", "tagging.json"  # The manifest's name says whose folder it is.
INDEX = "shots.index"

Manifest = dict[str, Any]


class Origin(NamedTuple):
    """Where a video is, and what it held when it was read."""

    source: str  # its absolute path
    checksum: str  # of all its bytes; the first release kept only the fingerprint
    stat: str  # of its sizes and times, which spare reading it again
    fingerprint: str = ""  # of a sample of its bytes, and of how it was read
    tokens: str = ""  # the path of its .npz within the folder, if an index lists one

    @classmethod
    def of(cls, video: Path, known: "Origin | None" = None) -> Self:
        """Reads a video's bytes, unless it is untouched since `known`. They may be unreadable."""
        source, files, state = os.path.realpath(video), files_of(video), xxhash.xxh3_64()
        try:
            stats = (file.stat() for file in files)
            stat = fingerprint([(x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in stats])
            if known and known.checksum and known.stat == stat:
                return cls(source, known.checksum, stat)
            for path in filter(Path.is_file, files):  # Reading a pipe would use it up.
                with path.open("rb") as file:
                    hashlib.file_digest(file, lambda: state)  # type: ignore[arg-type, return-value]
        except OSError:
            return cls(source, "", "")
        return cls(source, state.hexdigest(), stat)

    def has_changed(self) -> bool:
        """Whether the video is there, and is no longer the one that was read."""
        if not is_there(video := Path(self.source)):
            return False
        if self.checksum:
            return self.of(video, self).checksum != self.checksum
        # The fingerprint of a folder of images depends on a rate, which is lost.
        return video.is_file() and fingerprint_files([video], None) != self.fingerprint


def files_of(video: Path) -> list[Path]:
    """Returns the files that hold a video's content: itself, or a folder's images."""
    try:
        return (video.is_dir() and list_images(video)) or [video]
    except (OSError, UserError):
        return [video]


def manifest_of(model: "Encoder", model_path: str | None, window: int = 0) -> Manifest:
    """Describes how a folder's videos are read. A readout's bias tells one fit from another."""
    probes = {}
    for of, readout in model.probes.items():
        columns = [x | dict(near_chance=x["mse"] > NEAR_CHANCE) for x in readout.about["columns"]]
        probes[of] = readout.about | dict(columns=columns, bias=readout.bias.tolist())
    return dict(
        format=FORMAT_VERSION,
        model=model.digest,
        window=window,
        probes=probes,
        matching=model.config.model.matching,
        dtype=model.dtype,
        model_path=model_path,
    )


def read_manifest(folder: Path) -> Manifest:
    """Reads a folder's manifest, with the values that earlier releases left unsaid."""
    path = folder / (TAGGED if (folder / TAGGED).exists() else EMBEDDED)
    with named_damage(
        f"{path}: is missing or damaged. Give a folder that was the --out of `sdm embed` or `sdm "
        "tag`, or run that command with a new one."
    ):
        found = json.loads(path.read_bytes())
        check_format(path, found["format"], FORMAT_VERSION)
        needed = dict(model=found["model"], probes=dict(found["probes"]))
    return dict(window=0, matching=False, dtype="float32", model_path=None) | found | needed


def earlier_manifest(
    folder: Path, name: str, wanted: Manifest, outputs: Sequence[str]
) -> Manifest | None:
    """Returns the manifest of an earlier run, if any. Refuses a folder that a run would spoil.

    Args:
        folder: The command's --out.
        name: EMBEDDED or TAGGED.
        wanted: This run's manifest.
        outputs: The files that the command would replace, which a new folder must lack.
    """
    if not (folder / name).exists():
        other, command = (TAGGED, "tag") if name == EMBEDDED else (EMBEDDED, "embed")
        if (folder / other).exists():
            raise UserError(f"{folder}: holds the output of `sdm {command}`. Give another --out.")
        if taken := [x for x in outputs if (folder / x).exists()]:
            raise UserError(f"{folder}: has a {taken[0]} that is not ours. Give another --out.")
        return None
    if (dtype := (found := read_manifest(folder))["dtype"]) != wanted["dtype"]:
        raise UserError(f"{folder}: was made with --dtype {dtype}. Give that, or another --out.")
    return found
