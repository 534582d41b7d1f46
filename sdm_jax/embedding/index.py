"""One file that holds the outline of every shot's motion in a folder, for `sdm similar`.

Axes: V videos, M shots, K numbers per transition. It needs only NumPy, so a search starts quickly.
"""

import dataclasses
import io
import json
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sdm_jax.errors import check_format, named_damage
from sdm_jax.sdm.readout import PROBED_TOKENS
from sdm_jax.sdm.tagging import similarity

FORMAT_VERSION = 1
INDEX = "shots.index"


class IndexedVideo(NamedTuple):
    """Where a video is, and what it held when it was indexed."""

    source: str  # its absolute path
    checksum: str  # of all its bytes; the first release kept only the fingerprint
    stat: str  # of its size and times
    fingerprint: str = ""
    tokens: str = ""  # the path of its .npz within the folder, if it has one


class IndexedShot(NamedTuple):
    """A shot with at least one transition."""

    number: int  # within its video
    start: float  # in seconds
    end: float
    outlines: Mapping[str, np.ndarray]  # [PARTS, K], by "camera" and "object"


@dataclasses.dataclass(frozen=True)
class Index:
    """The shots of a folder, with the outlines of one kind of motion.

    Attributes:
        videos: The fields of each `IndexedVideo`.
        shots: [M, 4]: each shot's row in `videos`, its number, its start and its end.
        outlines: float32 [M, PARTS, K].
    """

    videos: list[list[str]]
    shots: np.ndarray
    outlines: np.ndarray

    def video_of(self, shot: int) -> IndexedVideo:
        return IndexedVideo(*self.videos[int(self.shots[shot, 0])])


def outlined(
    arrays: Mapping[str, np.ndarray], bounds: Sequence[float], manifest: Mapping[str, Any]
) -> list[IndexedShot]:
    """Outlines the motion of each shot that has a readable transition.

    Args:
        arrays: A video's arrays, as `sdm embed` saves them.
        bounds: The times at which its shots start, and at which the last one ends.
        manifest: That of the folder, whose model decides which arrays are compared.
    """
    compared = similarity.compared_arrays(manifest)
    # The first release saved no cuts, and the second no steps.
    within = np.isnan(arrays.get("cuts", np.full(len(arrays["primary"]), np.nan)))
    readable = within & (arrays.get("steps", 1) > 0)
    return [
        IndexedShot(
            i,
            bounds[i],
            bounds[i + 1],
            {of: similarity.outline(arrays[name][own]) for of, name in compared.items()},
        )
        for i, own in enumerate(similarity.transitions_by_shot(bounds, arrays["times"], readable))
        if len(own)
    ]


def encode(videos: Iterable[tuple[IndexedVideo, Iterable[IndexedShot]]]) -> bytes:
    """Returns the bytes of an index file, which is an uncompressed .npz."""
    listed: list[IndexedVideo] = []
    places: list[tuple[float, ...]] = []
    outlines: dict[str, list[np.ndarray]] = {of: [] for of in PROBED_TOKENS}
    for video, shots in videos:
        for shot in shots:
            places.append((len(listed), shot.number, shot.start, shot.end))
            for of, found in outlines.items():
                found.append(shot.outlines[of].astype(np.float32))
        listed.append(video)
    arrays: dict[str, Any] = {of: np.array(x, np.float32) for of, x in outlines.items()}
    arrays["videos"] = np.frombuffer(json.dumps(listed).encode(), np.uint8)
    arrays["shots"] = np.array(places, float).reshape(-1, 4)
    np.savez(buffer := io.BytesIO(), format=FORMAT_VERSION, **arrays)
    return buffer.getvalue()


def read(source: Path | io.BytesIO, of: str) -> Index:
    """Reads an index, with the outlines of the "camera" or of the "object" alone."""
    damaged = (
        f"{source}: is missing or damaged. Delete it, and run `sdm tag` or `sdm embed` on its "
        "folder again."
    )
    with (
        named_damage(damaged, EOFError, zipfile.BadZipFile),
        np.load(source, allow_pickle=False) as file,
    ):
        check_format(source, file["format"], FORMAT_VERSION)
        return Index(json.loads(file["videos"].tobytes()), file["shots"], file[of])
