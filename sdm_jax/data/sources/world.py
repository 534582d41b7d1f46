"""Natural scenes as a source of labelled videos. They are rendered as they are extracted."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from sdm_jax.data.images import IMAGE_SUFFIXES, list_images
from sdm_jax.data.sources.folder import walk
from sdm_jax.data.sources.source import Source, Video, clip_name, fingerprint, fingerprint_files
from sdm_jax.data.synthetic.recipe import label_of
from sdm_jax.data.world import layout
from sdm_jax.data.world.folder import WorldClips
from sdm_jax.errors import UserError


@dataclasses.dataclass
class World(Source):
    """Clips of every split but `train` are held out."""

    splits: Sequence[WorldClips]
    name: str = "world"

    def __post_init__(self) -> None:
        self.typical_frames = self.splits[0].frames

    @property
    def stamp(self) -> str:
        return fingerprint([(*_identity(clips), clips.count) for clips in self.splits])

    def videos(self) -> list[Video]:
        return [
            Video(
                name=clip_name(clips.split, index),
                fingerprint=fingerprint(*_identity(clips), index),
                frames=functools.partial(_frames, clips, index),
                label=label_of(clips.split, index),
                held_out=clips.split != "train",
            )
            for clips in self.splits
            for index in range(clips.count)
        ]


def from_config(config: ConfigDict) -> World:
    options = config.data.world
    if options.frames < config.data.frames:
        raise UserError(
            f"config.data.frames: the world's clips have {options.frames} frames, not "
            f"{config.data.frames}. Lower it, or raise config.data.world.frames."
        )
    root = Path(config.data.root).expanduser()
    shape = (options.frames, config.features.image_size, config.features.fps)
    photos = _photos(Path(config.data.photos).expanduser()) if config.data.photos else ()
    digest = fingerprint([fingerprint_files([photo]) for photo in photos]) if photos else ""
    counts = dict(train=options.clips, validation=options.validation_clips)
    return World([WorldClips(root, *split, *shape, photos, digest) for split in counts.items()])


def _photos(root: Path) -> tuple[Path, ...]:
    """At any depth."""
    photos = [path for folder, *_ in walk(root, lambda _: None) for path in list_images(folder)]
    if not photos:
        raise UserError(
            f"config.data.photos: {root} holds no images. Give a folder of "
            f"{', '.join(IMAGE_SUFFIXES)} files."
        )
    return tuple(photos)


def _identity(clips: WorldClips) -> tuple[str, int, str, str, int]:
    """The rate and the size are left out: a store has one of each."""
    return clips.source, layout.VERSION, clips.photos_digest, clips.split, clips.frames


def _frames(clips: WorldClips, index: int, fps: float, size: int) -> Iterator[np.ndarray]:
    return iter(dataclasses.replace(clips, size=size).clip(index).frames)
