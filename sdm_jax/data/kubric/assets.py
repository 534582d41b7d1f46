"""Finds the user's objects and backgrounds, and assigns each to the train or the test split."""

import dataclasses
import functools
from pathlib import Path

import numpy as np

from sdm_jax.data.sources.source import fingerprint, fingerprint_files
from sdm_jax.errors import UserError

SUFFIXES = dict(objects=(".obj",), backgrounds=(".hdr", ".exr"))
TEST_FRACTION = 0.1  # the fraction of the distinct files that is held out for the test split

# In Kubric's own collections, a mesh of this name lies beside each object. It is skipped.
_COLLISION_MESH = "collision_geometry"


@dataclasses.dataclass(frozen=True)
class Assets:
    """The files of one kind of asset. Without any, scenes use simple shapes or patterns."""

    train: tuple[Path, ...] = ()
    test: tuple[Path, ...] = ()
    digest: str = "built-in"

    def of(self, split: str) -> tuple[Path, ...]:
        """Returns the files that a split may use. All splits but "test" use the training files."""
        return self.test if split == "test" else self.train


def find_assets(kind: str, folder: str) -> Assets:
    """Finds the assets under a folder, and splits them by their content.

    Copies of a file therefore land in the same split, and the folder's location does not matter.

    Args:
        kind: Either "objects" or "backgrounds".
        folder: The folder to search, with its subfolders. An empty string gives no assets.

    Raises:
        UserError: If the folder holds fewer than two different files of that kind.
    """
    if not folder:
        return Assets()
    root = Path(folder).expanduser().resolve()
    files = sorted(
        (fingerprint_files([path]), path)
        for path in root.rglob("[!.]*")
        if path.suffix.lower() in SUFFIXES[kind] and path.stem != _COLLISION_MESH
    )
    distinct = sorted({content for content, _ in files})
    if len(distinct) < 2:
        raise UserError(
            f"{root}: holds {len(distinct)} different {' or '.join(SUFFIXES[kind])} files. Give "
            f"config.data.kubric.{kind} a folder with at least 2, so that the test has its own."
        )
    held_out = set(distinct[: max(1, round(TEST_FRACTION * len(distinct)))])
    return Assets(
        train=tuple(path for content, path in files if content not in held_out),
        test=tuple(path for content, path in files if content in held_out),
        digest=fingerprint([content for content, _ in files]),
    )


@functools.cache
def measure(path: Path) -> np.ndarray:
    """Returns the sides [3] of an .obj file's bounding box, as fractions of the longest."""
    try:
        rows = (line.split() for line in path.read_bytes().splitlines())
        vertices = np.array([row[1:4] for row in rows if row[:1] == [b"v"]], float)
        sides = np.ptp(vertices, axis=0)
        if sides.shape != (3,) or not 0 < sides.max() < np.inf:
            raise ValueError("its vertices span no space")
    except (OSError, ValueError) as error:
        raise UserError(
            f"{path}: cannot be read as a mesh ({error}). Replace or remove it."
        ) from error
    return sides / sides.max()
