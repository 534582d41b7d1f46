"""Outlines each shot's motion, keeps a folder's outlines in one file, and compares them.

Axes: V videos, M shots, S transitions, K numbers per transition. It needs only NumPy.
"""

import dataclasses
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sdm_jax.embedding.folder import Manifest, Origin
from sdm_jax.errors import check_format, named_damage
from sdm_jax.files import npz_bytes
from sdm_jax.sdm.readout import PROBED_TOKENS
from sdm_jax.tagging.tags import transitions_by_shot

FORMAT_VERSION = 1
PARTS = 4  # so that left and then right differs from standing still
# Outlines that are much smaller than these count as no motion, and larger ones by their direction.
# For a matching model's tokens and its object readout, both are about 2% of the frame a second.
TOKEN_FLOOR, OBJECT_FLOOR = 0.1, 0.007
CHUNK = 1024  # outlines at a time, which stay in the cache
RELATIVE_FLOOR = 0.1  # for any other tokens, as a fraction of the median outline's size


def outline(rows: np.ndarray) -> np.ndarray:
    """Averages rows [S, K] over each of PARTS equal spans of time, giving [PARTS, K]."""
    ends = np.linspace(0, len(rows), PARTS + 1)
    covered = np.clip(ends[:, None] - np.arange(len(rows)), 0, 1)
    return np.diff(covered, axis=0) @ rows * PARTS / len(rows)


def compared_arrays(manifest: Manifest) -> dict[str, str]:
    """Names what is compared for the "camera" and the "object", under a folder's model.

    Tokens rank better than what a probe reads from them. The exception is a matching model's
    residual token, which mostly says where the object is, so its readout is used.
    """
    has_readout = manifest["matching"] and "object" in manifest["probes"]
    return dict(camera="primary", object="object" if has_readout else "residual")


def direction_distances(
    outlines: np.ndarray, query: np.ndarray, compared: str, matching: bool
) -> np.ndarray:
    """Returns the distance [V] of each of `outlines` [V, PARTS, K] from `query` [PARTS, K].

    Each outline is scaled to about unit length first, so a slow pan to the left is nearer to a fast
    one than to a slow pan to the right. The distance is 0 for equal motion, and at most 2.

    Args:
        outlines: The shots to search.
        query: The shot to compare them with.
        compared: The array that they outline, from `compared_arrays`.
        matching: Whether the model has matching, in which case 0 stands for no motion. Other
            models' tokens are measured from the mean of `outlines`.
    """
    if compared == "object":  # Its third column, forward, is near chance.
        outlines, query = outlines[..., :2], query[..., :2]
    rows, wanted = outlines.reshape(len(outlines), -1), query.astype(np.float32).ravel()
    has_origin = matching and compared != "residual"
    if not has_origin:
        centre = np.tile(outlines.mean(axis=(0, 1)), PARTS)
        rows, wanted = rows - centre, wanted - centre
    sizes = np.sqrt(np.einsum("vk,vk->v", rows, rows))
    if has_origin:
        floor = np.sqrt(PARTS) * (OBJECT_FLOOR if compared == "object" else TOKEN_FLOOR)
    else:
        floor = RELATIVE_FLOOR * np.median(sizes) or 1
    scales = (1 / (sizes + floor)).astype(np.float32)
    wanted = wanted / np.float32(np.linalg.norm(wanted) + floor)
    found = np.empty(len(rows))
    for start in range(0, len(rows), CHUNK):
        chunk = np.s_[start : start + CHUNK]
        gaps = rows[chunk] * scales[chunk, None] - wanted
        found[chunk] = np.sqrt(np.einsum("vk,vk->v", gaps, gaps))
    return found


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
        videos: The fields of each `Origin`.
        shots: [M, 4]: each shot's row in `videos`, its number, its start and its end.
        outlines: float32 [M, PARTS, K].
    """

    videos: list[list[str]]
    shots: np.ndarray
    outlines: np.ndarray

    def video_of(self, shot: int) -> Origin:
        return Origin(*self.videos[int(self.shots[shot, 0])])


def outlined(
    arrays: Mapping[str, np.ndarray], bounds: Sequence[float], manifest: Manifest
) -> list[IndexedShot]:
    """Outlines the motion of each shot that has a readable transition.

    Args:
        arrays: A video's arrays, as `sdm embed` saves them.
        bounds: The times at which its shots start, and at which the last one ends.
        manifest: That of the folder, whose model decides which arrays are compared.
    """
    compared = compared_arrays(manifest)
    # The first release saved no cuts, and the second no steps.
    within = np.isnan(arrays.get("cuts", np.full(len(arrays["primary"]), np.nan)))
    readable = within & (arrays.get("steps", 1) > 0)
    shots = []
    for i, own in enumerate(transitions_by_shot(bounds, arrays["times"], readable)):
        if len(own):
            outlines = {of: outline(arrays[name][own]) for of, name in compared.items()}
            shots.append(IndexedShot(i, bounds[i], bounds[i + 1], outlines))
    return shots


def encode(videos: Iterable[tuple[Origin, Iterable[IndexedShot]]]) -> bytes:
    """Returns the bytes of an index file, which is an uncompressed .npz."""
    listed: list[Origin] = []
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
    return npz_bytes(format=FORMAT_VERSION, **arrays)


def read(source: Path | io.BytesIO, of: str) -> Index:
    """Reads an index, with the outlines of the "camera" or of the "object" alone."""
    damaged = (
        f"{source}: is missing or damaged. Delete it, and run `sdm tag` or `sdm embed` on its "
        "folder again."
    )
    with named_damage(damaged), np.load(source, allow_pickle=False) as file:
        check_format(source, file["format"], FORMAT_VERSION)
        return Index(json.loads(file["videos"].tobytes()), file["shots"], file[of])
