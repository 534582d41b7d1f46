"""Gives a prepared TFDS dataset, such as MOVi-E or DAVIS, as a source of videos."""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash
from ml_collections import ConfigDict
from tqdm import tqdm

from sdm_jax.data.sources.source import (
    Source,
    Video,
    fingerprint,
    fingerprint_files,
    unassign_if_none_held_out,
)
from sdm_jax.data.tfds.dataset import INFO, Dataset
from sdm_jax.data.tfds.records import Record
from sdm_jax.errors import UserError
from sdm_jax.labels import Label


def from_config(config: ConfigDict) -> Source:
    options = config.data.tfds
    if not options.folder:
        raise UserError(
            f"config.data.mix: names tfds. Give a prepared dataset's folder, the one with {INFO}, "
            "as config.data.tfds.folder."
        )
    return Prepared(Dataset.open(Path(options.folder).expanduser(), options.fps))


@dataclasses.dataclass
class Prepared(Source):
    """The videos of a prepared TFDS dataset. Those of every split but `train` are held out.

    A video that has poses gets its label from them.
    """

    dataset: Dataset
    name: str = "tfds"

    @functools.cached_property
    def stamp(self) -> str:
        files = [(x.path.name, fingerprint_files([x.path])) for x in self.dataset.shards]
        return fingerprint(files, self.dataset.fps)

    def videos(self) -> list[Video]:
        return self._listing

    @functools.cached_property
    def _listing(self) -> list[Video]:
        """Lists the videos. It reads every record once, since the name and label are inside it."""
        videos = [
            self._video(shard.split, f"{shard.path}, record {i}", record)
            for shard in tqdm(self.dataset.shards, "list tfds", unit="file", disable=None)
            for i, record in enumerate(self.dataset.records(shard))
        ]
        return unassign_if_none_held_out(videos)

    def _video(self, split: str, place: str, record: Record) -> Video:
        def frames(fps: float, size: int) -> Iterator[np.ndarray]:
            return self.dataset.parse(record(), place).frames(fps, size)

        example = self.dataset.parse(record(), place)
        content = fingerprint(xxhash.xxh3_64_hexdigest(b"".join(example.images)), example.fps)
        return Video(
            name=f"{split}/{example.name or content}",
            fingerprint=content,
            frames=frames,
            label=example.motion.label if example.motion else Label.UNLABELLED,
            held_out=split != "train",
        )
