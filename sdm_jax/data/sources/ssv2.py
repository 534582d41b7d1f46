"""Reads Something-Something v2. Its validation split is the probe's test split, and is held out."""

import collections
import dataclasses
import functools
from collections.abc import Collection
from pathlib import Path

from ml_collections import ConfigDict

from sdm_jax.data.sources.download import Download, read_json, size, unreadable, walk
from sdm_jax.data.sources.source import Source, Video, fingerprint, fingerprint_files, in_threads
from sdm_jax.errors import UserError, named_damage
from sdm_jax.video.cuts import MarkedVideo
from sdm_jax.video.reading import iter_frames

DOWNLOAD = Download(
    "ssv2",
    "the videos and labels of Something-Something v2 from Qualcomm (join the parts with `cat`)",
    "20bn-something-something-v2/ID.webm and labels/{labels,train,validation}.json",
)
_PREFIX = "something-something-v2-"  # The dataset's first release gave its label files this prefix.


@dataclasses.dataclass
class Ssv2(Source):
    """The training and validation videos of Something-Something v2, with their classes."""

    root: Path
    files: dict[str, Path]  # This maps an id to its video.
    classes: dict[str, int]  # This maps a name, as `class_name` spells it, to its number.
    train: dict[str, str]  # Each split maps an id to its class name.
    validation: dict[str, str]
    name: str = "ssv2"
    typical_frames: int = 8
    marks_cuts = True

    @property
    def stamp(self) -> str:
        """A hash of the ids in each split, and of their files' sizes. It opens no video."""
        ids = sorted(self.train), sorted(self.validation)
        present = [key for split in ids for key in split if key in self.files]
        return fingerprint(ids, present, [size(self.files[key]) for key in present])

    def videos(self) -> list[Video]:
        return in_threads(self._video, [*self.train, *self.validation])

    def find(self, names: Collection[str]) -> list[Video]:
        return [self._video(key) for key in names if key in self.train or key in self.validation]

    def _video(self, key: str) -> Video:
        held_out = key in self.validation
        if (path := self.files.get(key)) is None:
            cause = f"{key}.webm: is in the labels, but not under {self.root}. Fetch it again."
            return unreadable(key, cause, held_out)
        frames, marked = functools.partial(iter_frames, path), functools.partial(MarkedVideo, path)
        return Video(key, fingerprint_files([path]), frames, held_out=held_out, marked=marked)


def from_config(config: ConfigDict) -> Ssv2:
    return read(config.data.ssv2)


def read(setting: str) -> Ssv2:
    """Finds the videos and reads the labels, given the folder in `config.data.ssv2`."""
    root = DOWNLOAD.root(setting)
    files, lists = {}, collections.defaultdict(list)
    for folder, _, names in walk(root):
        for name in names:
            stem, _, suffix = name.lower().rpartition(".")
            if suffix == "webm":
                files[stem] = folder / name
            elif suffix == "json":
                lists[stem.removeprefix(_PREFIX)].append(folder / name)
    labels, train, validation = (
        DOWNLOAD.only(root, f"{part}.json", lists[part])
        for part in ("labels", "train", "validation")
    )
    source = Ssv2(root, files, _read_classes(labels), _read_split(train), _read_split(validation))
    if both := source.train.keys() & source.validation.keys():
        raise UserError(
            f"{train}: shares {len(both):,} ids with {validation.name}, such as {min(both)}. "
            "Restore the official lists."
        )
    if not any(key in files for key in (*source.train, *source.validation)):
        raise DOWNLOAD.absent(f"{root} has none of the videos that the labels list")
    return source


def class_name(template: str) -> str:
    """Returns a label's template in lower case, with single spaces and without brackets.

    The words in the brackets stay, since they are not always "something".
    """
    return " ".join(template.replace("[", "").replace("]", "").lower().split())


def _read_classes(path: Path) -> dict[str, int]:
    cure = "It must map each class name to its own number, from 0. Fetch it again."
    with named_damage(f"{path}: is not the table of classes. {cure}"):
        classes = {class_name(name): int(index) for name, index in read_json(path).items()}
    if not classes or sorted(classes.values()) != list(range(len(classes))):
        raise UserError(f"{path}: skips or repeats a class. {cure}")
    return classes


def _read_split(path: Path) -> dict[str, str]:
    shape = 'a list of rows that each have "id" and "template"'
    with named_damage(f"{path}: is not {shape}. Fetch it again."):
        rows = [(str(row["id"]).strip(), class_name(row["template"])) for row in read_json(path)]
    split = dict(rows)
    if len(split) < len(set(rows)):
        key = next(key for key, name in rows if split[key] != name)
        raise UserError(f"{path}: gives id {key} two classes. Restore the official list.")
    return split
