"""Finds the video that a cell of a table names."""

import collections
import functools
import os
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from sdm_jax.data.sources.folder import find_videos
from sdm_jax.data.tables import folded
from sdm_jax.errors import UserError
from sdm_jax.video.images import list_images


class Finder:
    """Finds videos by their paths from any of `folders`, or by their names under the first."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders = folders

    def at(self, name: str) -> list[Path]:
        """Returns the video whose path is `name`, in a list that is empty if there is none."""
        for folder in self.folders if name else ():
            for spelling in (name, name.replace("\\", "/")):
                path = folder / os.path.expanduser(spelling)  # noqa: PTH111, as a Path may raise.
                try:
                    if path.is_file() or (path.is_dir() and list_images(path)):
                        return [path]
                except (OSError, UserError):
                    continue
        return []

    def matching(self, name: str) -> list[Path]:
        """Returns the video at `name`, or else every video whose path ends with it.

        Case is ignored then, and the suffix may be left out. An absolute path, as from another
        computer, matches if it ends with a video's whole path below the folder.
        """
        if found := self.at(name):
            return found
        written = PureWindowsPath(folded(name))  # It takes both kinds of slash.
        whole, endings = self._index
        if not written.anchor:
            return endings.get(written.parts, [])
        tails = (written.parts[i:] for i in range(len(written.parts)))
        return next((whole[tail] for tail in tails if tail in whole), [])

    @functools.cached_property
    def _index(self) -> tuple[dict[tuple[str, ...], list[Path]], ...]:
        """The videos under the first folder by their whole paths, and by each ending of those."""
        whole, endings = collections.defaultdict(list), collections.defaultdict(list)
        for path, files in find_videos(self.folders[0]):
            parts = tuple(map(folded, path.relative_to(self.folders[0]).parts))
            whole[parts].append(path)
            for name in {path.name, path.stem if files == [path] else path.name}:
                for i in range(len(parts)):
                    endings[*parts[i:-1], folded(name)].append(path)
        return whole, endings
